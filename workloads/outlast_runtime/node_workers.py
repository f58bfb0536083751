"""An agent's side of its node's workers: keeps them up, and passes messages to and fro."""

import asyncio
import contextlib
import shutil
import struct
from collections.abc import Callable
from pathlib import Path

from outlast_api.launch import NodeSettings
from outlast_runtime import messages
from outlast_runtime.ray_launch import RayProcess, RaySettings, new_folder

# The framing of multiprocessing's Connection, which the fork servers use.
_LENGTH = struct.Struct("!i")


class NodeWorkers:
    """The workers of one Ray process."""

    def __init__(
        self,
        node: NodeSettings,
        welcome: messages.Welcome,
        report: Callable[[messages.Message], None],
    ) -> None:
        self.welcome = welcome
        self._node = node
        self._report = report
        self._workers: dict[asyncio.StreamWriter, messages.Ready] = {}
        self._settings = RaySettings(
            token=node.token,
            address=node.address,
            folder=new_folder(),
            gcs_address=welcome.ray_address,
            workers=welcome.workers,
            use_gpu=welcome.use_gpu,
            colocated=node.colocated,
        )

    async def start(self) -> None:
        self._server = await asyncio.start_unix_server(self._serve, self._settings.agent_socket)
        self.ray = RayProcess(self._settings)

    def stop(self) -> None:
        self._workers.clear()
        self._server.close()
        self.ray.stop()

    def report_if_ready(self) -> None:
        if len(self._workers) == self.welcome.workers:
            self._report(min(self._workers.values(), key=lambda ready: ready.device.memory_bytes))

    def begin(self, start: messages.Start) -> None:
        snapshots = Path(self._node.snapshot_folder)
        # A folder for each attempt, so that pieces of two can never mix.
        folder = snapshots / f"epoch-{self.welcome.epoch}-attempt-{start.number}"
        # Freeing tens of gigabytes takes seconds, which would stop the heartbeats.
        asyncio.get_running_loop().run_in_executor(None, _remove, _attempt_folders(snapshots))
        snapshots.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir()
        ranks = range(start.first_rank, start.attempt.layout.world_size)
        for worker, rank in zip(self._workers, ranks, strict=False):
            address = self._node.address
            fork = messages.Fork(start=start, rank=rank, address=address, snapshot_folder=folder)
            _send(worker, fork)

    def send_to_first(self, message: messages.Message) -> None:
        for worker in list(self._workers)[:1]:
            _send(worker, message)

    def send_to_all(self, message: messages.Message) -> None:
        for worker in self._workers:
            _send(worker, message)

    async def _serve(self, reader: asyncio.StreamReader, worker: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
                message = messages.decode(await reader.readexactly(length))
                if isinstance(message, messages.Ready):
                    # Ranks take the GPUs in order, so that each node's are wired alike.
                    known = (self._workers | {worker: message}).items()
                    self._workers = dict(sorted(known, key=lambda item: item[1].gpu_index))
                    self.report_if_ready()
                else:
                    self._report(message)
        worker.close()
        if self._workers.pop(worker, None):
            self._report(messages.Unready(why="one of its workers died"))
            # A worker of the new group may have come before the last of the old one went.
            self.report_if_ready()


def sweep(snapshots: Path) -> None:
    _remove(_attempt_folders(snapshots))
    with contextlib.suppress(OSError):
        snapshots.rmdir()


def _attempt_folders(snapshots: Path) -> list[Path]:
    return list(snapshots.glob("epoch-*-attempt-*"))


def _remove(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _send(worker: asyncio.StreamWriter, message: messages.Message) -> None:
    data = messages.encode(message)
    worker.write(_LENGTH.pack(len(data)) + data)
