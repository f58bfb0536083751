"""Stores a job's counters, and shows only what a later head will carry on from."""

import asyncio
import math
import threading
import time
from collections.abc import Callable

from outlast_core.output.experience import Experience

# Past this, the store is down, and it matters more to see the counters move.
_LONGEST_LAG_SECONDS = 30.0


class Totals:
    """A counter that fell when its head died would look to Prometheus like a reset."""

    def __init__(
        self,
        live: Experience,
        write: Callable[[Experience], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._live, self._write, self._clock = live, write, clock
        self._stored: Experience | None = None
        self._stored_at, self._lock = -math.inf, threading.Lock()
        self._shown, self._shown_at = live.model_copy(deep=True), clock()

    @property
    def shown(self) -> Experience:
        if self._clock() - self._shown_at > _LONGEST_LAG_SECONDS:
            self._shown, self._shown_at = self._live.model_copy(deep=True), self._clock()
        return self._shown

    async def flush(self, last: bool = False) -> None:
        taken, taken_at = self._live.model_copy(deep=True), self._clock()
        if last:
            taken.head_at_work = False
        await asyncio.to_thread(self._store, taken, taken_at)
        if taken_at >= self._shown_at:
            self._shown, self._shown_at = taken, taken_at

    def _store(self, taken: Experience, taken_at: float) -> None:
        # The thread of a cancelled flush goes on, and must not land after a later one.
        with self._lock:
            if taken != self._stored and taken_at >= self._stored_at:
                self._write(taken)
                self._stored, self._stored_at = taken, taken_at
