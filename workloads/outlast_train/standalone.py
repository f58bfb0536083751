"""Hosts the engine under torchrun: each rank uploads its own file, and rank 0 commits."""

import math
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

import torch.distributed as dist

from outlast_api.schema import Record
from outlast_core.attempt import Attempt, Milestone, SnapshotPiece, StepResult, Vitals, Wishes
from outlast_core.output.log import CheckpointId
from outlast_core.output.writer import RunWriter, manifest_of, upload_rank_file
from outlast_core.storage import StoreUnavailableError

_FLUSH_SECONDS = 1.0
_POLL_SECONDS = 0.05
_RETRY_SECONDS = 5.0


class Opening(Record):
    """What rank 0 finds in the output, for all ranks."""

    attempt: Attempt
    epoch: int
    number: int
    nodes: int
    resumed: CheckpointId | None


class StandaloneHost:
    """`writer` is given on rank 0 alone. Leaving the block waits for the last save."""

    def __init__(
        self, opening: Opening, store: dist.Store, writer: RunWriter | None, interval: float
    ) -> None:
        self.vitals = Vitals()
        self.saved: CheckpointId | None = None
        self._opening, self._store, self._writer, self._interval = opening, store, writer, interval
        self._memory = tempfile.TemporaryDirectory(prefix="outlast-", dir="/dev/shm")
        self._background = ThreadPoolExecutor(1)
        self._work: list[Future[None]] = []
        self._saving: Future[None] | None = None
        self._save_due = time.monotonic() + interval
        self._flush_due = 0.0
        self._stop = self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closed = kind is not None
        with self._memory, self._background:
            for work in () if self._closed else self._work:
                work.result()

    def stop(self) -> None:
        self._stop = True

    def reached(self, milestone: Milestone) -> None:
        """torchrun watches no progress."""

    def wishes(self) -> Wishes:
        while self._work and self._work[0].done():
            self._work.pop(0).result()
        save = self._writer is not None and time.monotonic() >= self._save_due
        return Wishes(save=save, stop=self._stop)

    def step_done(self, result: StepResult) -> None:
        assert self._writer
        opening = self._opening
        self._writer.history.add(result, opening.number, opening.nodes, opening.attempt.layout)
        if time.monotonic() >= self._flush_due:
            self._flush_due = time.monotonic() + _FLUSH_SECONDS
            self._work.append(self._background.submit(self._persist, self._writer.history.flush))
            print(f"step {result.step}, loss {result.loss:.4f}", flush=True)

    def snapshot_path(self, last: bool) -> Path:
        if self._saving and not last:
            # A kept step may come while the file is still being stored.
            self._saving.result()
        # Until the commit, which shows that every rank is done with its file.
        self._save_due = math.inf
        return Path(self._memory.name, f"slot-{int(last)}")

    def snapshot_done(self, piece: SnapshotPiece) -> None:
        self._saving = self._background.submit(self._save, piece, time.monotonic())
        self._work.append(self._saving)

    def _persist(self, write: Callable[[], None]) -> None:
        while not self._closed:
            try:
                return write()
            except StoreUnavailableError as error:
                print(f"{error}; trying again", file=sys.stderr)
                time.sleep(_RETRY_SECONDS)
        raise CancelledError

    def _save(self, piece: SnapshotPiece, taken_at: float) -> None:
        attempt = self._opening.attempt
        checkpoint = CheckpointId(self._opening.epoch, self._opening.number, piece.step)
        self._persist(
            partial(upload_rank_file, piece.path, checkpoint.uri(attempt.output), piece.rank)
        )
        self._store.set(f"piece-{piece.step}-{piece.rank}", piece.model_dump_json())
        if self._writer:
            keys = [f"piece-{piece.step}-{rank}" for rank in range(attempt.layout.world_size)]
            # The store's own wait would lock out the training thread.
            while not self._store.check(keys):
                if self._closed:
                    return
                time.sleep(_POLL_SECONDS)
            pieces = [SnapshotPiece.model_validate_json(self._store.get(key)) for key in keys]
            self._persist(
                partial(self._writer.commit, checkpoint, manifest_of(pieces, attempt.layout))
            )
            self._save_due = taken_at + self._interval
        self.saved = checkpoint
