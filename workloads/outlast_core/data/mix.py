"""Which source gives the n-th sample, for any n and without counting up to it."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Protocol

from outlast_core.data.quota import Quota

MAX_CYCLE = 100_000


class Mix(Protocol):
    def draw(self, slot: int) -> tuple[int, int]:
        """The source of `slot`, and how many earlier slots that source had."""

    def counts(self, slots: int) -> list[int]:
        """How many of the first `slots` each source has."""


def mix_by(weights: Sequence[float]) -> Mix:
    """Each source's count is exact whenever every source's share is a whole number."""
    shares = _shares(weights)
    return Quota(shares) if sum(shares) <= MAX_CYCLE else _Tree(shares)


def phase_mix_by(weights: Sequence[float]) -> Mix:
    """Closer to weights of many digits than `mix_by`, whose order stored jobs resume on."""
    shares = _shares(weights)
    return Quota(shares) if sum(shares) <= MAX_CYCLE * min(shares) else _Tree(shares)


def _shares(weights: Sequence[float]) -> list[int]:
    # As decimals, so that 0.6 and 0.4 are 3 to 2.
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    whole = [fraction.numerator * scale // fraction.denominator for fraction in fractions]
    divisor = math.gcd(*whole)
    return [share // divisor for share in whole]


class _Tree:
    """For shares of any size: a Huffman tree, in which each node splits its slots between its
    children by rounding. Every count is less than two samples from its share."""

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
