"""One rank of one attempt: forms the process group and hosts the engine."""

import contextlib
import os
import queue
import socket
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from outlast_api.errors import InputError
from outlast_core.attempt import NumericsError, SnapshotPiece, StepResult, Wishes
from outlast_core.output.manifest import CheckpointDamagedError
from outlast_core.policy.failures import Cause
from outlast_core.storage import StoreUnavailableError
from outlast_runtime import messages
from outlast_runtime.worker_settings import WorkerSettings
from outlast_train.engine.loop import train
from outlast_train.model.export import export_model
from outlast_train.parallel.groups import COLLECTIVE_TIMEOUT


class RankHost:
    """The engine's `Host`, on a pipe to the fork server."""

    def __init__(self, order: messages.Fork, pipe: Connection) -> None:
        self._order = order
        self._pipe = pipe
        self._send_lock = threading.Lock()
        self._wishes: queue.SimpleQueue[Wishes] = queue.SimpleQueue()
        self.rendezvous: queue.SimpleQueue[messages.Rendezvous] = queue.SimpleQueue()
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()

    def wishes(self) -> Wishes:
        return Wishes() if self._wishes.empty() else self._wishes.get()

    def step_done(self, result: StepResult) -> None:
        self.send(messages.Stepped(attempt=self._order.start.number, result=result))

    def snapshot_path(self, last: bool) -> Path:
        # A save is asked for only when the one before is stored, but a stop may come any time.
        return self._order.snapshot_folder / f"slot-{int(last)}-rank-{self._order.rank}"

    def snapshot_done(self, piece: SnapshotPiece) -> None:
        self.send(messages.Snapshotted(attempt=self._order.start.number, piece=piece))

    def send(self, message: messages.Message) -> None:
        with self._send_lock:
            self._pipe.send_bytes(messages.encode(message))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                match message := messages.decode(self._pipe.recv_bytes()):
                    case messages.Wish():
                        self._wishes.put(message.wishes)
                    case messages.Rendezvous():
                        self.rendezvous.put(message)
        os._exit(1)


def run_rank(order: messages.Fork, settings: WorkerSettings, pipe: Connection) -> None:
    host = RankHost(order, pipe)
    number, attempt = order.start.number, order.start.attempt
    try:
        torch.set_num_threads(settings.threads)
        if order.start.task == "export":
            assert attempt.checkpoint
            parts = attempt.layout.world_size
            export_model(attempt.job, attempt.output, attempt.checkpoint, order.rank, parts)
            host.send(messages.Exported(attempt=number, rank=order.rank))
        else:
            train(attempt, host, _form_group(order, settings, host))
    except Exception as error:
        traceback.print_exc()
        cause, message = diagnose(error)
        host.send(
            messages.RankFailed(attempt=number, rank=order.rank, cause=cause, message=message)
        )
    # Wait to be killed. Leaving first would break the peers' collectives, and hide the cause.
    host.listener.join()


def _form_group(order: messages.Fork, settings: WorkerSettings, host: RankHost) -> torch.device:
    size = order.start.attempt.layout.world_size
    if order.rank == 0:
        family = socket.AF_INET6 if ":" in order.address else socket.AF_INET
        # Our own socket, or the store would listen on every interface.
        listener = socket.create_server((order.address, 0), family=family, backlog=size)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            order.address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        host.send(messages.Rendezvous(attempt=order.start.number, address=order.address, port=port))
    else:
        meeting = host.rendezvous.get()
        store = dist.TCPStore(meeting.address, meeting.port)
    gpu = None if settings.gpu_index is None else torch.device("cuda", settings.gpu_index)
    if gpu:
        torch.cuda.set_device(gpu)
    dist.init_process_group(
        "nccl" if gpu else "gloo",
        store=store,
        rank=order.rank,
        world_size=size,
        timeout=COLLECTIVE_TIMEOUT,
        device_id=gpu,
    )
    return gpu or torch.device("cpu")


_CAUSES: dict[type[Exception], Cause] = {
    InputError: "input",
    CheckpointDamagedError: "damaged",
    StoreUnavailableError: "store",
    NumericsError: "error",
    dist.DistError: "link",
}


def diagnose(error: BaseException) -> tuple[Cause, str]:
    """Looks through the errors that torch wraps around the first one."""
    link: BaseException | None = error
    while link:
        for kind, cause in _CAUSES.items():
            if isinstance(link, kind):
                return cause, str(link)
        # gloo raises a plain RuntimeError, which only its source file's name gives away.
        if isinstance(link, RuntimeError) and "gloo" in str(link).lower():
            return "link", str(link)
        error, link = link, link.__cause__
    return "error", f"{type(error).__name__}: {error}"
