"""A mix in which every source is always less than one sample from its share.

Each sample of a source has a window of slots, and of those that are open, the first to close goes.
"""

import heapq
from functools import lru_cache

import numpy as np

_BLOCK_SLOTS = 256
_KEPT_BLOCKS = 512


class Quota:
    """Finding a place in it takes time in proportion to the gaps of its rarest source."""

    def __init__(self, shares: list[int]) -> None:
        self._shares, self._period = shares, sum(shares)
        self._block = lru_cache(_KEPT_BLOCKS)(self._draws_of_block)

    def draw(self, slot: int) -> tuple[int, int]:
        periods, offset = divmod(slot, self._period)
        block, place = divmod(offset, _BLOCK_SLOTS)
        taken, source = divmod(self._block(block)[place], len(self._shares))
        return source, periods * self._shares[source] + taken

    def counts(self, slots: int) -> list[int]:
        """Every sample whose window has closed has gone, and open ones have filled their gaps."""
        counts = [slots * share // self._period for share in self._shares]
        if sum(counts) == slots:
            return counts
        waiting = sorted((self._opens(source, n), source) for source, n in enumerate(counts))
        ready: list[tuple[int, int]] = []
        for gap in self._gaps(counts, waiting[0][0], slots):
            while waiting and waiting[0][0] <= gap:
                _, source = heapq.heappop(waiting)
                heapq.heappush(ready, (self._closes(source, counts[source]), source))
            counts[heapq.heappop(ready)[1]] += 1
        return counts

    def _opens(self, source: int, number: int) -> int:
        return number * self._period // self._shares[source]

    def _closes(self, source: int, number: int) -> int:
        return -(-(number + 1) * self._period // self._shares[source])

    def _gaps(self, closed: list[int], start: int, stop: int) -> list[int]:
        """The slots before `stop` that the `closed` samples leave free. None is before `start`."""
        period, length = self._period, stop - start
        exact = np.int64 if period * (length + 2) < 2**63 else object
        opened, firsts, numbers = 0, [], []
        for share, count in zip(self._shares, closed, strict=True):
            earlier = min(-(-start * share // period), count)
            opened += earlier
            firsts.append(earlier * period - start * share if earlier < count else 0)
            numbers.append(count - earlier)
        # For each closed sample that opens from `start` on: its source, and its place among those.
        sources = np.repeat(np.arange(len(closed)), numbers)
        places = np.arange(len(sources)) - (np.cumsum(numbers) - numbers)[sources]
        scaled = np.array(firsts, exact)[sources] + places.astype(exact) * period
        opening = (scaled // np.array(self._shares, exact)[sources]).astype(np.int64)
        unfilled = np.cumsum(1 - np.bincount(opening, minlength=length)) - (opened - start)
        wanted = np.arange(1, stop - sum(closed) + 1)
        found: list[int] = np.searchsorted(np.maximum.accumulate(unfilled), wanted).tolist()
        return [start + gap for gap in found]

    def _draws_of_block(self, block: int) -> list[int]:
        """Here a number and a source are `number * sources + source`, which is faster than a pair
        and sorts alike. A draw's number is how many earlier ones its source had."""
        first, sources = block * _BLOCK_SLOTS, len(self._shares)
        taken, draws = self.counts(first), []
        waiting = sorted(self._opens(each, n) * sources + each for each, n in enumerate(taken))
        ready: list[int] = []
        for slot in range(first, min(first + _BLOCK_SLOTS, self._period)):
            while waiting and waiting[0] < (slot + 1) * sources:
                source = heapq.heappop(waiting) % sources
                heapq.heappush(ready, self._closes(source, taken[source]) * sources + source)
            source = heapq.heappop(ready) % sources
            draws.append(taken[source] * sources + source)
            taken[source] += 1
            heapq.heappush(waiting, self._opens(source, taken[source]) * sources + source)
        return draws
