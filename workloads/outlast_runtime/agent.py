"""A node's agent: stays connected to the supervisor, and keeps its Ray Train workers up."""

import asyncio
import contextlib
import logging
import os
import random

import aiohttp

from outlast_api.launch import NodeSettings
from outlast_api.redaction import without_secrets
from outlast_runtime import messages, processes
from outlast_runtime.channel import Channel
from outlast_runtime.log_capture import LogCapture
from outlast_runtime.node_duty import NodeDuty
from outlast_runtime.piece_server import serving_pieces

_SUPERVISOR_SILENCE_SECONDS = 20.0
_POLL_SECONDS = 0.25
_RAY_STARTS = 3
# Just under what an aiohttp server accepts.
_ECHO_BYTES = 1_000_000

log = logging.getLogger("outlast")


class Agent:
    def __init__(self, settings: NodeSettings, logs: LogCapture) -> None:
        self._settings, self._logs = settings, logs
        self._supervisor: Channel | None = None
        self._welcome: messages.Welcome | None = None
        self._failed_starts = 0
        self._leaving = False
        self._released = asyncio.Event()

    def leave(self) -> None:
        """Exits once the supervisor has what it needs from this node."""
        self._leaving = True
        if self._supervisor:
            self._supervisor.send(messages.Leaving())
        else:
            self._released.set()

    async def run(self) -> None:
        settings = self._settings
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {settings.token}"},
            # A new head has a new address.
            connector=aiohttp.TCPConnector(use_dns_cache=False, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=3, total=_SUPERVISOR_SILENCE_SECONDS),
        )
        async with self._http, asyncio.TaskGroup() as tasks:
            self._duty = duty = NodeDuty(settings, tasks, self._send, self._test_link)
            # Shared memory outlives a container's restart.
            duty.sweep()
            try:
                async with serving_pieces(settings.address, settings.token, duty.shelf.find) as at:
                    tasks.create_task(self._stay_connected(at))
                    tasks.create_task(self._watch_workers())
                    await self._released.wait()
            finally:
                duty.stop_workers()
                duty.sweep()
            # A transfer may be stuck on the store.
            processes.exit_with_descendants(0)

    def _send(self, message: messages.Message) -> None:
        if self._supervisor:
            # The head need not know this node's credentials. A snapshot has no prose, and is long.
            is_long = isinstance(message, messages.Snapshotted)
            self._supervisor.send(message if is_long else without_secrets(message))

    async def _stay_connected(self, server: str) -> None:
        url, query = f"{self._settings.supervisor}/agent", {"node": self._settings.node}
        while not self._leaving:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                socket = await self._http.ws_connect(url, params=query, max_msg_size=0)
                await self._obey(Channel(socket), server)
            await asyncio.sleep(_POLL_SECONDS)
        self._released.set()

    async def _obey(self, supervisor: Channel, server: str) -> None:
        try:
            async for message in supervisor.messages(_SUPERVISOR_SILENCE_SECONDS):
                match message:
                    case messages.Welcome() if (
                        self._welcome and message.epoch < self._welcome.epoch
                    ):
                        break
                    case messages.Welcome():
                        await self._join(supervisor, message, server)
                    case messages.Release():
                        self._released.set()
                    case _:
                        self._duty.obey(message)
        finally:
            log.info("disconnected from the supervisor")
            self._supervisor = None
            supervisor.close()
            self._duty.stand_down()

    async def _join(self, supervisor: Channel, welcome: messages.Welcome, server: str) -> None:
        log.info("joined epoch %d as %s", welcome.epoch, self._settings.node)
        # Only a head that has claimed the output welcomes a node.
        self._logs.store_in(welcome.output)
        duty, before, self._welcome = self._duty, self._welcome, welcome
        if not before or before.run != welcome.run:
            duty.take_up(welcome)
        supervisor.send(duty.shelf.hello(self._settings.machine, server))
        self._supervisor = supervisor
        if self._leaving:
            self.leave()
        elif before and before.session == welcome.session:
            duty.obey(messages.Examine())
        else:
            self._failed_starts = 0
            await duty.start_workers(welcome)

    async def _watch_workers(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not (workers := self._duty.workers):
                continue
            workers.look_for_stopped(_POLL_SECONDS)
            if workers.complete:
                self._failed_starts = 0
            # With no supervisor there is no Ray head to join either.
            if self._supervisor and not workers.ray.alive:
                self._failed_starts += 1
                if self._failed_starts == _RAY_STARTS:
                    raise RuntimeError(f"Ray died {_RAY_STARTS} times before its workers were up")
                await self._duty.start_workers(workers.welcome)

    async def _test_link(self) -> str | None:
        """A broken connection is tried again: it is as likely the head's fault."""
        sent = random.randbytes(_ECHO_BYTES)
        while True:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                url = f"{self._settings.supervisor}/echo"
                async with self._http.post(url, data=sent, raise_for_status=True) as answer:
                    return None if await answer.read() == sent else "its link alters data"
            await asyncio.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    own = NodeSettings.from_environment(os.environ)
    agent = Agent(own, LogCapture(own.node, own.machine, own.job_name))
    processes.run_service(agent.run, on_termination=agent.leave)
