"""Which source gives the n-th sample, for any n and without counting up to it."""

import heapq
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import islice
from typing import Protocol

MAX_CYCLE = 100_000


class Mix(Protocol):
    def draw(self, slot: int) -> tuple[int, int]:
        """The source of `slot`, and how many earlier slots that source had."""

    def counts(self, slots: int) -> list[int]:
        """How many of the first `slots` each source has."""


def mix_by(weights: Sequence[float]) -> Mix:
    """Each source's count is exact whenever every source's share is a whole number."""
    # As decimals, so that 0.6 and 0.4 are 3 to 2.
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    whole = [int(fraction * scale) for fraction in fractions]
    divisor = math.gcd(*whole)
    shares = [share // divisor for share in whole]
    return _Cycle(shares) if sum(shares) <= MAX_CYCLE else _Tree(shares)


class _Cycle:
    """One period, written out. Every count is less than one sample from its share."""

    def __init__(self, shares: list[int]) -> None:
        self._shares = shares
        self._period = sum(shares)

    @cached_property
    def _draws(self) -> list[int]:
        return list(self._each_draw())

    def _each_draw(self) -> Iterator[int]:
        """Here a number and a source are `number * sources + source`, which is faster than a pair
        and sorts alike. A draw's number is how many earlier ones its source had."""
        shares, period, sources = self._shares, self._period, len(self._shares)
        # A source's next sample has a window of slots. Of those open, the first to close goes.
        waiting, taken = list(range(sources)), [0] * sources
        ready: list[int] = []
        for next_slot in range(sources, (period + 1) * sources, sources):
            while waiting and waiting[0] < next_slot:
                source = heapq.heappop(waiting) % sources
                closes = -(-(taken[source] + 1) * period // shares[source])
                heapq.heappush(ready, closes * sources + source)
            source = heapq.heappop(ready) % sources
            yield taken[source] * sources + source
            taken[source] += 1
            opens = taken[source] * period // shares[source]
            heapq.heappush(waiting, opens * sources + source)

    def draw(self, slot: int) -> tuple[int, int]:
        periods, offset = divmod(slot, self._period)
        taken, source = divmod(self._draws[offset], len(self._shares))
        return source, periods * self._shares[source] + taken

    def counts(self, slots: int) -> list[int]:
        periods, offset = divmod(slots, self._period)
        counts = [periods * share for share in self._shares]
        for draw in islice(self._each_draw(), offset):
            counts[draw % len(counts)] += 1
        return counts


class _Tree:
    """For a period too long to write out: a Huffman tree, in which each node splits its slots
    between its children by rounding. Every count is less than two samples from its share."""

    def __init__(self, shares: list[int]) -> None:
        self._sources = len(shares)
        self._shares = list(shares)
        self._children: dict[int, tuple[int, int]] = {}
        roots = sorted((share, node) for node, share in enumerate(shares))
        while len(roots) > 1:
            (left_share, left), (right_share, right) = heapq.heappop(roots), heapq.heappop(roots)
            self._children[len(self._shares)] = left, right
            heapq.heappush(roots, (left_share + right_share, len(self._shares)))
            self._shares.append(left_share + right_share)
        self._root = roots[0][1]

    def _left_count(self, node: int, slots: int) -> int:
        left, total = self._shares[self._children[node][0]], self._shares[node]
        return (2 * slots * left + total) // (2 * total)

    def draw(self, slot: int) -> tuple[int, int]:
        node = self._root
        while node in self._children:
            left, right = self._children[node]
            before = self._left_count(node, slot)
            goes_left = self._left_count(node, slot + 1) > before
            node, slot = (left, before) if goes_left else (right, slot - before)
        return node, slot

    def counts(self, slots: int) -> list[int]:
        counts = {self._root: slots}
        for node, (left, right) in reversed(self._children.items()):
            counts[left] = self._left_count(node, counts[node])
            counts[right] = counts[node] - counts[left]
        return [counts[source] for source in range(self._sources)]
