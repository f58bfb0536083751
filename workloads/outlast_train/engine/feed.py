"""A replica's rows, read ahead."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash

from outlast_core.attempt import Vitals
from outlast_core.data.batch import Batch, Batches
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.storage import StoreUnavailableError
from outlast_train.engine.vitals import excused
from outlast_train.model.micro_batch import MicroBatch, micro_batch
from outlast_train.parallel.stage import Stage

DIGEST_MODULUS = 2**53
RESERVE_BYTES = 32 * 2**20
"""For the rows of later steps, and as much again for those of validation."""
PATIENCE_SECONDS = 120.0
"""To give a read up costs all ranks a restart, and the steps since the last snapshot."""
_PAUSE_SECONDS = 0.5
_TOKEN_BYTES = 36
_ROW_OVERHEAD_BYTES = 2**12

_Rows = TypeVar("_Rows")


@dataclass(frozen=True)
class Share:
    """A replica's part of one batch."""

    micro_batches: list[MicroBatch]
    targets: float = 0.0
    digest: int = 0


class Feed:
    def __init__(
        self, batches: Batches, job: ResolvedJob, stage: Stage, vitals: Vitals, remote: bool
    ) -> None:
        """Of `remote` rows it builds up a reserve, to train on while their store is down."""
        self._batches, self._job, self._stage, self._vitals = batches, job, stage, vitals
        self._thread = ThreadPoolExecutor(1, "feed")
        self._closed = Event()
        self._rows = self._rows_of(job.training.global_batch_size)
        row_bytes = job.data.sequence_length * _TOKEN_BYTES + _ROW_OVERHEAD_BYTES
        self._reserve_rows = RESERVE_BYTES // row_bytes if remote else 0
        self._ahead: deque[Future[Batch]] = deque()
        self._held_out: dict[range, Batch] = {}

    def training(self, step: int) -> Share:
        """Steps must be asked for in order."""
        if not self._rows:
            return self._blank()
        if self._ahead and self._ahead[0].done() and self._ahead[0].exception():
            # The store may be back by now.
            while self._ahead:
                self._ahead.pop().cancel()
        # Two reads a step, so that the reserve grows with no burst of requests.
        idle = not self._ahead or self._ahead[-1].done()
        reserve = min(len(self._ahead) + 2 * idle, self._reserve_rows // len(self._rows))
        last = min(step + max(reserve, 2) - 1, self._job.training.steps)
        for later in range(step + len(self._ahead), last + 1):
            number = self._job.training.batch_at(later)
            self._ahead.append(self._read(self._batches.training, number, self._rows))
        return self._share(self._await(self._ahead.popleft()), self._rows)

    def validation(self) -> Iterator[Share]:
        """A global batch at a time, which bounds the memory."""
        total, size = self._batches.validation_rows, self._job.training.global_batch_size
        for start in range(0, total, size):
            mine = self._rows_of(min(size, total - start))
            rows = range(start + mine.start, start + mine.stop)
            yield self._share(self._validation_batch(rows), rows) if rows else self._blank()

    def _validation_batch(self, rows: range) -> Batch:
        if rows in self._held_out:
            return self._held_out[rows]
        # On the same thread, so that `batches` need not be thread-safe.
        batch = self._await(self._read(self._batches.validation, rows))
        if sum(map(len, self._held_out)) + len(rows) <= self._reserve_rows:
            self._held_out[rows] = batch
        return batch

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self, reader: Callable[..., _Rows], *arguments: Any) -> Future[_Rows]:
        def patiently() -> _Rows:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while True:
                try:
                    return reader(*arguments)
                except StoreUnavailableError as error:
                    hopeless = error.refused or time.monotonic() > deadline
                    if hopeless or self._closed.wait(_PAUSE_SECONDS):
                        raise

        return self._thread.submit(patiently)

    def _await(self, reading: Future[Batch]) -> Batch:
        with excused(self._vitals, not reading.done()):
            return reading.result()

    def _rows_of(self, batch_size: int) -> range:
        return self._stage.layout.rows_of(self._stage.groups.place.replica, batch_size)

    def _share(self, batch: Batch, rows: range) -> Share:
        layout, masked = self._stage.layout, self._job.data.mask_between_documents
        size = layout.micro_batch_size
        micro_batches = [
            micro_batch(batch, slice(start, start + size), self._stage.device, masked, layout.tp)
            for start in range(0, len(rows), size)
        ]
        return Share(
            micro_batches, float(batch.weights.sum(dtype=np.float64)), _digest(batch, rows)
        )

    def _blank(self) -> Share:
        """A replica with no rows must still join the collectives of a forward and a backward."""
        tokens = torch.zeros(1, self._stage.layout.tp, dtype=torch.int64, device=self._stage.device)
        return Share([MicroBatch(tokens, tokens, tokens.float())])


def _digest(batch: Batch, rows: range) -> int:
    """A sum over rows, so any split gives the same; each hash is seeded with its row's place."""
    arrays = (batch.sample_ids, batch.tokens, batch.targets, batch.weights)
    hashes = (
        xxhash.xxh3_64_intdigest(b"".join(array[index].tobytes() for array in arrays), row)
        for index, row in enumerate(rows)
    )
    return sum(hashes) % DIGEST_MODULUS
