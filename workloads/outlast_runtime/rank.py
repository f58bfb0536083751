"""One rank of one attempt: forms the process group and hosts the engine."""

import contextlib
import logging
import os
import queue
import socket
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from outlast_api.errors import OutlastError
from outlast_core.attempt import (
    CorruptionError,
    Milestone,
    NumericsError,
    SnapshotPiece,
    StepResult,
    Vitals,
    Wishes,
)
from outlast_core.policy.health import PULSE_SECONDS, Pulse
from outlast_runtime import messages
from outlast_runtime.diagnosis import diagnose
from outlast_runtime.link_probe import measure_link_if_asked
from outlast_runtime.nccl_probe import probe_transport
from outlast_runtime.worker_settings import WorkerSettings
from outlast_train.engine.loop import train
from outlast_train.engine.profiling import StepProfiler
from outlast_train.engine.self_test import check_arithmetic
from outlast_train.model.export import export_model
from outlast_train.parallel.groups import join_world
from outlast_train.parallel.waiting import waits_for_peers

log = logging.getLogger("outlast")


class RankHost:
    """The engine's `Host`, on a pipe to the fork server."""

    def __init__(self, order: messages.Fork, pipe: Connection) -> None:
        self.vitals = Vitals()
        self.rendezvous: queue.SimpleQueue[messages.Rendezvous] = queue.SimpleQueue()
        self._order = order
        self._pipe = pipe
        self._send_lock = threading.Lock()
        self._slots: queue.SimpleQueue[Path] = queue.SimpleQueue()
        self._profiler = StepProfiler(self.vitals)
        # The sooner the first snapshot, the less a second fault can undo.
        self._save, self._stop, self._waits_for_slot = True, False, False
        self.listener = threading.Thread(target=self._listen, daemon=True)
        self.listener.start()
        threading.Thread(target=self._pulse, daemon=True).start()

    def reached(self, milestone: Milestone) -> None:
        self.send(messages.Reached, milestone=milestone)

    def wishes(self) -> Wishes:
        self._profiler.tick()
        return Wishes(save=self._save, stop=self._stop, no_room=self._slots.empty())

    def step_done(self, result: StepResult) -> None:
        self.send(messages.Stepped, result=result)

    def snapshot_path(self, last: bool) -> Path:
        self._save, self._waits_for_slot = False, True
        path = self._slots.get()
        self._waits_for_slot = False
        return path

    def snapshot_done(self, piece: SnapshotPiece) -> None:
        self.send(messages.Snapshotted, piece=piece)

    def send(self, kind: type[messages.FromRank], **fields: Any) -> None:
        message = kind(attempt=self._order.start.number, rank=self._order.rank, **fields)
        with self._send_lock:
            self._pipe.send_bytes(message.model_dump_json().encode())

    def _listen(self) -> None:
        rank, output = self._order.rank, self._order.start.attempt.output
        with contextlib.suppress(EOFError, OSError):
            while True:
                match message := messages.decode(self._pipe.recv_bytes()):
                    case messages.Wish():
                        self._save, self._stop = True, self._stop or message.stop
                    case messages.Profile(request=request) if rank in request.ranks:
                        self._profiler.want(request.steps, request.uri(output, rank))
                    case messages.Slot():
                        self._slots.put(message.path)
                    case messages.Rendezvous():
                        self.rendezvous.put(message)
        os._exit(1)

    def _pulse(self) -> None:
        vitals, ticks = self.vitals, -1
        with contextlib.suppress(OSError):
            while True:
                time.sleep(PULSE_SECONDS)
                vitals.ticks += self._waits_for_slot
                still, ticks = vitals.ticks == ticks, vitals.ticks
                pulse = Pulse(
                    ticks=ticks,
                    excused=vitals.excused,
                    waiting=still and waits_for_peers(),
                    busy_seconds=vitals.busy_seconds,
                    work=vitals.work,
                    reference_pairs=vitals.reference_pairs,
                    memory_bytes=vitals.memory_bytes,
                )
                self.send(messages.Pulsed, pulse=pulse)


def run_rank(order: messages.Fork, settings: WorkerSettings, pipe: Connection) -> None:
    host, attempt = RankHost(order, pipe), order.start.attempt
    try:
        torch.set_num_threads(settings.threads)
        size = attempt.layout.world_size
        if order.start.task == "export":
            assert attempt.checkpoint
            export_model(attempt.job, attempt.output, attempt.checkpoint, order.rank, size)
            host.send(messages.Exported)
        else:
            device = join_world(_meet(order, host), order.rank, size, settings.gpu_index)
            measure_link_if_asked(attempt, host.vitals, device, settings.device)
            train(attempt, host, device)
    except Exception as error:
        log.exception("the rank failed")
        cause, first = diagnose(error)
        host.send(
            messages.RankFailed,
            cause=cause,
            message=_describe(first),
            suspects=first.suspects if isinstance(first, CorruptionError) else (),
            step=first.step if isinstance(first, NumericsError) else 0,
        )
    # Wait to be killed. Leaving first would break the peers' collectives, and hide the cause.
    host.listener.join()


def run_self_test(order: messages.Examine, settings: WorkerSettings, pipe: Connection) -> None:
    gpu, problem = settings.gpu_index, None
    try:
        torch.set_num_threads(settings.threads)
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        if gpu is not None:
            torch.cuda.set_device(device)
        check_arithmetic(device)
        # A node's GPUs all get the same network.
        if gpu == 0 and order.probe:
            transport = probe_transport(_start_lone_communicator)
            pipe.send_bytes(messages.encode(messages.Probed(transport=transport)))
    except Exception as error:
        log.exception("the self-test failed")
        problem = _describe(error)
    pipe.send_bytes(messages.encode(messages.Examined(number=order.number, problem=problem)))


def _start_lone_communicator() -> None:
    device = join_world(dist.HashStore(), rank=0, size=1, gpu=0)
    dist.all_reduce(torch.zeros(1, device=device))


def _meet(order: messages.Fork, host: RankHost) -> dist.Store:
    if order.rank:
        meeting = host.rendezvous.get()
        return dist.TCPStore(meeting.address, meeting.port)
    family = socket.AF_INET6 if ":" in order.address else socket.AF_INET
    backlog = order.start.attempt.layout.world_size
    # Our own socket, or the store would listen on every interface.
    listener = socket.create_server((order.address, 0), family=family, backlog=backlog)
    port = listener.getsockname()[1]
    host.send(messages.Rendezvous, address=order.address, port=port)
    return dist.TCPStore(
        order.address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, OutlastError) else f"{type(error).__name__}: {error}"
