"""An agent's side of its node's workers: keeps them up, and passes messages to and fro."""

import asyncio
import contextlib
import struct
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from outlast_api.launch import NodeSettings
from outlast_core.planning.devices import Device
from outlast_runtime import messages
from outlast_runtime.log_relay import relay
from outlast_runtime.ray_launch import RayProcess, RaySettings, new_folder

# The framing of multiprocessing's Connection, which the fork servers use.
_LENGTH = struct.Struct("!i")
# Longer than a profiler or a debugger stops a process to read its stack.
_STOPPED_SECONDS = 2.0


@dataclass(eq=False)
class Worker:
    writer: asyncio.StreamWriter
    up: messages.WorkerUp
    server: psutil.Process
    rank: tuple[messages.Forked, psutil.Process] | None = None
    exam: tuple[int, asyncio.Future[str | None]] | None = None
    probed: messages.Probed | None = None
    """Kept, because NCCL takes seconds to start, and a recovery may wait for a self-test."""
    stopped_seconds: float = 0.0

    def send(self, message: messages.Message) -> None:
        data = messages.encode(message)
        self.writer.write(_LENGTH.pack(len(data)) + data)

    def kill(self) -> None:
        """Ray Train then starts the node's workers again."""
        for process in filter(None, [self.server, self.rank and self.rank[1]]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class NodeWorkers:
    """The workers of one Ray process. `changed` is called when one has come or gone."""

    def __init__(
        self,
        node: NodeSettings,
        welcome: messages.Welcome,
        report: Callable[[messages.Message], None],
        changed: Callable[[], None],
    ) -> None:
        self.welcome = welcome
        self.workers: list[Worker] = []
        self._report, self._changed = report, changed
        self._exams = 0
        self._settings = RaySettings(
            token=node.token,
            address=node.address,
            folder=new_folder(),
            gcs_address=welcome.ray_address,
            workers=welcome.workers,
            use_gpu=welcome.use_gpu,
            colocated=node.colocated,
        )

    @property
    def complete(self) -> bool:
        return len(self.workers) == self.welcome.workers

    @property
    def device(self) -> Device:
        return min((w.up.device for w in self.workers), key=lambda device: device.memory_bytes)

    async def start(self) -> None:
        self._server = await asyncio.start_unix_server(self._serve, self._settings.agent_socket)
        self._prints = await asyncio.start_unix_server(relay, self._settings.log_socket)
        self.ray = RayProcess(self._settings)

    def stop(self) -> None:
        workers, self.workers = self.workers, []
        self._server.close()
        self._prints.close()
        self.ray.stop()
        for worker in workers:
            worker.kill()

    def send_to_all(self, message: messages.Message) -> None:
        for worker in self.workers:
            worker.send(message)

    async def self_test(self) -> str | None:
        """Returns what is wrong with a worker's arithmetic, if anything is."""
        self._exams += 1
        answers = []
        for worker in self.workers:
            answers.append(answer := asyncio.get_running_loop().create_future())
            worker.exam = self._exams, answer
            worker.send(messages.Examine(number=self._exams, probe=not worker.probed))
            if worker.probed:
                # The head may be a new one.
                self._report(worker.probed)
        return next(filter(None, await asyncio.gather(*answers)), None)

    def look_for_stopped(self, seconds: float) -> None:
        """A stopped process is sure to be a hang, so no timeout need be waited out."""
        for worker in self.workers:
            frozen, rank = _is_stopped(worker.server), worker.rank
            stopped = frozen or (rank and _is_stopped(rank[1]))
            worker.stopped_seconds = worker.stopped_seconds + seconds if stopped else 0.0
            if worker.stopped_seconds < _STOPPED_SECONDS:
                continue
            worker.stopped_seconds = 0.0
            if frozen:
                worker.kill()
            elif rank:
                attempt, number = rank[0].attempt, rank[0].rank
                self._report(
                    messages.RankFailed(
                        attempt=attempt,
                        rank=number,
                        cause="hang",
                        message="its process is stopped",
                        suspects=(number,),
                    )
                )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        worker = None
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError, psutil.Error):
            up = await _read(reader)
            assert isinstance(up, messages.WorkerUp)
            worker = Worker(writer, up, psutil.Process(up.pid))
            # Ranks take the GPUs in order, so that each node's are wired alike.
            self.workers = sorted([*self.workers, worker], key=lambda each: each.up.gpu_index)
            self._changed()
            while True:
                self._receive(worker, await _read(reader))
        writer.close()
        if worker and worker in self.workers:
            self.workers.remove(worker)
            worker.kill()
            self._changed()

    def _receive(self, worker: Worker, message: messages.Message) -> None:
        match message:
            case messages.Forked():
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.rank = message, psutil.Process(message.pid)
            case messages.Probed():
                worker.probed = message
                self._report(message)
            case messages.Examined():
                if worker.exam and worker.exam[0] == message.number and not worker.exam[1].done():
                    worker.exam[1].set_result(message.problem)
            case _:
                self._report(message)


async def _read(reader: asyncio.StreamReader) -> messages.Message:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return messages.decode(await reader.readexactly(length))


def _is_stopped(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_STOPPED and process.is_running())
    except psutil.NoSuchProcess:
        return False
