"""Copies a rank's state to shared memory while the next step computes."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor

from outlast_core.attempt import Host, SnapshotPiece
from outlast_core.output.manifest import RankFile
from outlast_train.engine.vitals import excused
from outlast_train.parallel.stage import Stage
from outlast_train.state.file_format import bytes_of, checksum
from outlast_train.state.plans import SavePlan
from outlast_train.state.shared_file import SharedFile


@dataclass
class _Order:
    """One snapshot, as the loop and the thread that writes it share it."""

    path: Path
    step: int
    total_tokens: int
    last: bool
    lineage: int
    starting_seconds: float = 0.0
    awaited_since: float = math.inf
    copied: Event = field(default_factory=Event)
    written: bool = False


@dataclass(frozen=True)
class _Slot:
    """A file, and views of each tensor's place in it, which cost more to make than a small copy."""

    file: SharedFile
    targets: list[Any]
    contents: dict[str, memoryview]


class Snapshots:
    """One snapshot at a time. `state` may change only after `wait_for_copy`."""

    def __init__(self, stage: Stage, state: dict[str, Tensor], host: Host) -> None:
        self._stage, self._host = stage, host
        self._plan = plan = SavePlan(stage.tensors, state, stage.layout, stage.groups.place)
        self._sources = [_for_copying(tensor, stage.device) for tensor in plan.state.values()]
        self._slots: dict[Path, _Slot] = {}
        self._stream = torch.cuda.Stream(stage.device) if stage.device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._running: Future[None] | None = None
        self._order: _Order | None = None
        self._cores = torch.get_num_threads()

    @property
    def writing(self) -> bool:
        """Whether `start` would have to wait for the snapshot before."""
        return self._order is not None and not self._order.written

    def start(self, step: int, total_tokens: int, last: bool) -> None:
        self.wait_until_done()
        # The last slot may be free only once an upload has ended.
        with excused(self._host.vitals, last):
            path = self._host.snapshot_path(last)
        began = time.perf_counter()
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        order = self._order = _Order(path, step, total_tokens, last, self._stage.audit.lineage)
        self._running = self._thread.submit(self._write, order)
        order.starting_seconds = time.perf_counter() - began
        if last:
            self.wait_for_copy()

    def wait_for_copy(self) -> None:
        """Checksums are taken from the copy, so training need not wait for them."""
        if self._running is not None and self._order is not None:
            self._order.awaited_since = min(self._order.awaited_since, time.perf_counter())
            self._order.copied.wait()
            if self._running.done():
                self.wait_until_done()

    def wait_until_done(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def close(self) -> None:
        self._thread.shutdown()
        while self._slots:
            self._slots.popitem()[1].file.release()

    def _write(self, order: _Order) -> None:
        try:
            if self._stream is not None:
                # The device and the stream are settings of each thread.
                torch.cuda.set_stream(self._stream)
            slot = self._map(order.path)
            # The cost is to foretell the next snapshot's, and a file is mapped only once.
            began, cpu_began = time.perf_counter(), time.thread_time()
            self._copy(slot)
            pause = max(0.0, time.perf_counter() - max(began, order.awaited_since))
        finally:
            order.copied.set()
        checksums = {}
        for key, content in slot.contents.items():
            checksums[key] = checksum(content)
            self._host.vitals.ticks += 1
        header = self._plan.header(order.step, order.total_tokens, checksums)
        bytes_of(slot.file.bytes)[: self._plan.header_size] = header
        piece = SnapshotPiece(
            step=order.step,
            total_tokens=order.total_tokens,
            rank=self._plan.rank,
            path=order.path,
            file=RankFile(size=self._plan.size, checksum=checksum(header)),
            tensors=self._plan.described,
            last=order.last,
            cost=order.starting_seconds + pause + (time.thread_time() - cpu_began) / self._cores,
            lineage=order.lineage,
        )
        order.written = True
        self._host.snapshot_done(piece)

    def _map(self, path: Path) -> _Slot:
        for stale in [known for known, slot in self._slots.items() if not slot.file.is_current()]:
            self._slots.pop(stale).file.release()
        if path not in self._slots:
            file = SharedFile(path, self._plan.size, self._stream is not None, self._host.vitals)
            sizes = [tensor.nbytes for tensor in self._plan.state.values()]
            parts = file.bytes[self._plan.header_size :].split(sizes)
            targets = [_for_copying(part, self._stage.device) for part in parts]
            contents = dict(zip(self._plan.state, map(bytes_of, parts), strict=True))
            self._slots[path] = _Slot(file, targets, contents)
        return self._slots[path]

    def _copy(self, slot: _Slot) -> None:
        for target, source in zip(slot.targets, self._sources, strict=True):
            if self._stream is None:
                target[:] = source
            else:
                target.copy_(source, non_blocking=True)
            self._host.vitals.ticks += 1
        if self._stream is not None:
            # Unlike the stream's own wait, this does not spin on a core.
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


def _for_copying(tensor: Tensor, device: torch.device) -> Any:
    """A tensor's bytes. On a CPU, torch's copy would start a second team of threads."""
    flat = tensor.view(-1).view(torch.uint8)
    return flat.numpy() if device.type == "cpu" else flat
