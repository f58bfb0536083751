"""A node's agent: runs its Ray Train workers, owns their snapshots and uploads them."""

import asyncio
import contextlib
import os
from functools import partial
from pathlib import Path

import aiohttp

from outlast_api.launch import NodeSettings
from outlast_core.attempt import SnapshotPiece
from outlast_core.output.writer import upload_piece
from outlast_runtime import messages, processes
from outlast_runtime.channel import Channel
from outlast_runtime.node_workers import NodeWorkers, sweep
from outlast_runtime.retrying import until_stored

_SUPERVISOR_SILENCE_SECONDS = 20.0
_POLL_SECONDS = 0.25
_RAY_STARTS = 3

log = processes.start_logging()


class Agent:
    def __init__(self, settings: NodeSettings) -> None:
        self._settings = settings
        self._supervisor: Channel | None = None
        self._workers: NodeWorkers | None = None
        self._epoch = 0
        self._failed_starts = 0
        self._pieces: list[messages.Snapshotted] = []
        self._upload: asyncio.Task[None] | None = None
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
        snapshots = Path(self._settings.snapshot_folder)
        # Shared memory outlives a container's restart.
        sweep(snapshots)
        try:
            async with asyncio.TaskGroup() as self._tasks:
                duties = [self._stay_connected(), self._keep_ray_up()]
                tasks = [self._tasks.create_task(duty) for duty in duties]
                await self._released.wait()
                self._cancel_upload()
                for task in tasks:
                    task.cancel()
        finally:
            if self._workers:
                self._workers.stop()
            sweep(snapshots)

    async def _stay_connected(self) -> None:
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._settings.token}"},
            # A new head has a new address.
            connector=aiohttp.TCPConnector(use_dns_cache=False),
            timeout=aiohttp.ClientTimeout(sock_connect=3, total=_SUPERVISOR_SILENCE_SECONDS),
        ) as session:
            url, query = f"{self._settings.supervisor}/agent", {"node": self._settings.node}
            while not self._leaving:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    socket = await session.ws_connect(url, params=query, max_msg_size=0)
                    await self._obey(Channel(socket))
                await asyncio.sleep(_POLL_SECONDS)
        self._released.set()

    async def _obey(self, supervisor: Channel) -> None:
        self._supervisor = supervisor
        try:
            async for message in supervisor.messages(_SUPERVISOR_SILENCE_SECONDS):
                if not isinstance(message, messages.Welcome):
                    self._handle(message)
                elif message.epoch < self._epoch:
                    break
                else:
                    await self._join(message)
        finally:
            log.info("disconnected from the supervisor")
            self._supervisor = None
            supervisor.close()
            self._cancel_upload()
            self._handle(messages.Abort())

    async def _join(self, welcome: messages.Welcome) -> None:
        log.info("joined epoch %d as %s", welcome.epoch, self._settings.node)
        self._epoch = welcome.epoch
        if self._leaving:
            self.leave()
        elif self._workers and self._workers.welcome.session == welcome.session:
            self._workers.report_if_ready()
        else:
            self._failed_starts = 0
            await self._start_workers(welcome)

    async def _start_workers(self, welcome: messages.Welcome) -> None:
        if self._workers:
            self._workers.stop()
        self._workers = None
        workers = NodeWorkers(self._settings, welcome, self._report)
        await workers.start()
        self._workers = workers

    async def _keep_ray_up(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            # With no supervisor there is no Ray head to join either.
            if self._supervisor and self._workers and not self._workers.ray.alive:
                self._report(messages.Unready(why="its Ray processes died"))
                self._failed_starts += 1
                if self._failed_starts == _RAY_STARTS:
                    raise RuntimeError(f"Ray died {_RAY_STARTS} times before its workers were up")
                await self._start_workers(self._workers.welcome)

    def _handle(self, message: messages.Message) -> None:
        match message:
            case messages.Release():
                self._released.set()
            case messages.Upload():
                self._cancel_upload()
                self._upload = self._tasks.create_task(self._upload_snapshot(message))
            case messages.Start() if self._workers:
                self._cancel_upload()
                self._pieces.clear()
                self._workers.begin(message)
            case messages.Wish() if self._workers:
                self._workers.send_to_first(message)
            case messages.Abort() | messages.Rendezvous() if self._workers:
                self._workers.send_to_all(message)

    def _report(self, message: messages.Message) -> None:
        match message:
            case messages.Ready():
                log.info("the workers are ready")
                self._failed_starts = 0
            case messages.Snapshotted(piece=piece):
                self._pieces = [old for old in self._pieces if old.piece.path != piece.path]
                self._pieces.append(message)
        if self._supervisor:
            self._supervisor.send(message)

    async def _upload_snapshot(self, order: messages.Upload) -> None:
        def delayed(piece: SnapshotPiece, why: Exception) -> None:
            if piece.path.exists():
                self._report(messages.UploadDelayed(why=str(why)))
            elif self._supervisor:
                # The supervisor then gives up this save, and takes the node back as a new one.
                log.warning("something has deleted the snapshot %s", piece.path)
                self._supervisor.close()

        async def store(piece: SnapshotPiece) -> None:
            await until_stored(partial(upload_piece, piece, order.uri), partial(delayed, piece))

        wanted = order.checkpoint.attempt, order.checkpoint.step
        pieces = [held.piece for held in self._pieces if (held.attempt, held.piece.step) == wanted]
        await asyncio.gather(*map(store, pieces))
        self._report(messages.Uploaded(checkpoint=order.checkpoint))

    def _cancel_upload(self) -> None:
        if self._upload:
            self._upload.cancel()


if __name__ == "__main__":
    agent = Agent(NodeSettings.from_environment(os.environ))
    processes.run_service(agent.run, on_termination=agent.leave)
