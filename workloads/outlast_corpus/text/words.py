"""The words of a block of documents. A Chinese or Japanese character counts as a word."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast_corpus.text.characters import DIGIT, HAN, look_up

type Hashes = NDArray[np.uint64]
type Places = NDArray[np.intp]

# A block's arrays should stay in the processor's cache.
_BLOCK_CHARACTERS = 2**17
_BASE = 0x9E3779B97F4A7C15
_INVERSE = pow(_BASE, -1, 2**64)


class Words:
    """The documents lie end to end, each followed by a line end."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        joined = "\n".join([*texts, ""]).encode("utf-32-le", "surrogatepass")
        self.codes = np.frombuffer(joined, "<u4").astype(np.intp)
        self.edges = np.cumsum([0, *(len(text) + 1 for text in texts)])
        """Each document's first character, and then the end."""
        self.kinds, values = look_up(self.codes)
        is_alone, is_first = self.kinds >= HAN, self.kinds >= DIGIT
        is_first[1:] &= ~is_first[:-1] | is_alone[:-1] | is_alone[1:]
        self.starts = np.flatnonzero(is_first)
        """Each word's first character."""
        self.firsts = self.starts.searchsorted(self.edges)
        """Each document's first word, and then the end."""
        self.counts = np.diff(self.firsts)
        self.documents = np.repeat(np.arange(len(texts)), self.counts)
        """Each word's document."""
        # Polynomial hashes: a sum over any span, moved back to place 0, is the span's hash.
        rising, self._falling = _powers(len(values))
        values *= rising
        self.hashes = mixed(np.add.reduceat(values, self.starts) * self._falling[self.starts])
        self._sums = np.zeros(len(self.starts) + 1, np.uint64)
        np.cumsum(self.hashes * rising[: len(self.starts)], out=self._sums[1:])

    def spans(self, starts: Places, stops: Places) -> Hashes:
        """A hash of the words from each start to below its stop."""
        return mixed((self._sums[stops] - self._sums[starts]) * self._falling[starts])

    def grams(self, length: int) -> tuple[Hashes, Places]:
        """A hash of each run of so many words within a document, and its first word."""
        starts = np.flatnonzero(self.documents[: 1 - length] == self.documents[length - 1 :])
        return self.spans(starts, starts + length), starts

    def total(self, documents: Places, weights: NDArray[Any] | None = None) -> NDArray[Any]:
        return np.bincount(documents, weights, len(self.texts))

    def count_characters(self, is_counted: NDArray[np.bool_]) -> Places:
        return np.diff(np.flatnonzero(is_counted).searchsorted(self.edges))


def blocks(texts: Sequence[str]) -> Iterator[tuple[int, Words]]:
    """Each block after the number of its first document."""
    first, size = 0, 0
    for stop, text in enumerate(texts, 1):
        size += len(text) + 1
        if size >= _BLOCK_CHARACTERS or stop == len(texts):
            yield first, Words(texts[first:stop])
            first, size = stop, 0


def mixed(values: Hashes) -> Hashes:
    """Spreads each bit over all, in place."""
    values ^= values >> np.uint64(32)
    values *= np.uint64(0xD6E8FEB86659FD93)
    values ^= values >> np.uint64(32)
    return values


def _powers(count: int) -> tuple[Hashes, Hashes]:
    usual = 4 * _BLOCK_CHARACTERS
    rising, falling = _usual_powers(usual) if count <= usual else _new_powers(count)
    return rising[:count], falling[:count]


def _new_powers(count: int) -> tuple[Hashes, Hashes]:
    rising, falling = (np.full(count, base, np.uint64).cumprod() for base in (_BASE, _INVERSE))
    return rising.view(np.uint64), falling.view(np.uint64)


_usual_powers = cache(_new_powers)
