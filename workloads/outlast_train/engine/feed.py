"""A replica's shares, read ahead."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any

from outlast_core.attempt import Vitals
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.storage import StoreUnavailableError
from outlast_train.engine.share import HostShare, Reader, Share
from outlast_train.engine.vitals import excused

RESERVE_BYTES = 32 * 2**20
"""For the rows of later steps, and as much again for those of validation."""
PATIENCE_SECONDS = 120.0
"""To give a read up costs all ranks a restart, and the steps since the last snapshot."""
_PAUSE_SECONDS = 0.5
_TOKEN_BYTES = 36
_ROW_OVERHEAD_BYTES = 2**12


def patiently[Result](request: Callable[[], Result], closed: Event | None = None) -> Result:
    """Tries again while the store is down."""
    deadline, closed = time.monotonic() + PATIENCE_SECONDS, closed or Event()
    while True:
        try:
            return request()
        except StoreUnavailableError as error:
            hopeless = error.refused or time.monotonic() > deadline
            if hopeless or closed.wait(_PAUSE_SECONDS):
                raise


class Feed:
    def __init__(
        self, reader: Reader, job: ResolvedJob, replicas: int, vitals: Vitals, remote: bool
    ) -> None:
        """Of `remote` rows it builds up a reserve, to train on while their store is down."""
        self._reader, self._training, self._vitals = reader, job.training, vitals
        self._thread = ThreadPoolExecutor(1, "feed")
        self._closed = Event()
        self.validation_size = reader.validation_size
        row_bytes = job.data.sequence_length * _TOKEN_BYTES + _ROW_OVERHEAD_BYTES
        self._reserve_rows = RESERVE_BYTES // row_bytes * replicas if remote else 0
        """Of all replicas together."""
        self._ahead: deque[Future[HostShare]] = deque()
        self._held_out: dict[range, HostShare] = {}

    def training(self, step: int) -> Share:
        """Steps must be asked for in order."""
        if self._ahead and self._ahead[0].done() and self._ahead[0].exception():
            # The store may be back by now.
            while self._ahead:
                self._ahead.pop().cancel()
        # Two reads a step, so that the reserve grows with no burst of requests.
        idle = not self._ahead or self._ahead[-1].done()
        most = self._reserve_rows // self._training.batch_size_at(step)
        reserve = min(len(self._ahead) + 2 * idle, most)
        last = min(step + max(reserve, 2) - 1, self._training.steps)
        for later in range(step + len(self._ahead), last + 1):
            number = self._training.batch_at(later)
            self._ahead.append(self._read(self._reader.training, number))
        return self._await(self._ahead.popleft())()

    def validation(self) -> Iterator[Share]:
        """A global batch at a time, which bounds the memory."""
        total, size = self.validation_size, self._training.global_batch_size
        for start in range(0, total, size):
            yield self._validation_share(range(start, min(start + size, total)))()

    def _validation_share(self, rows: range) -> HostShare:
        if rows in self._held_out:
            return self._held_out[rows]
        share = self._await(self._read(self._reader.validation, rows))
        if rows.stop <= self._reserve_rows:
            self._held_out[rows] = share
        return share

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self, reader: Callable[[Any], HostShare], which: Any) -> Future[HostShare]:
        return self._thread.submit(patiently, partial(reader, which), self._closed)

    def _await(self, reading: Future[HostShare]) -> HostShare:
        with excused(self._vitals, not reading.done()):
            return reading.result()
