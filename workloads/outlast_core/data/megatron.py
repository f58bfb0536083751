"""Megatron's token shards. The .bin holds token ids end to end. The .idx holds a header, each
sequence's length, each sequence's offset in bytes, and each document's first sequence."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast_api.errors import InputError

ReadRange = Callable[[int, int], bytes]

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SEARCH_BLOCK = 1024
_CHECK_BLOCK = 2**20


def dtype_for(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<i4")


def index_bytes(lengths: NDArray[np.int64], dtype: np.dtype[Any]) -> bytes:
    """The .idx of documents that are one sequence each."""
    code = next(code for code, name in _DTYPES.items() if dtype == name)
    offsets = (np.cumsum(lengths) - lengths) * dtype.itemsize
    return b"".join(
        [
            _HEADER.pack(_MAGIC, 1, code, len(lengths), len(lengths) + 1),
            lengths.astype("<i4").tobytes(),
            offsets.astype("<i8").tobytes(),
            np.arange(len(lengths) + 1, dtype="<i8").tobytes(),
        ]
    )


def check_ids(ids: NDArray[Any], vocab_size: int, uri: str, first: int) -> None:
    """`ids` are the tokens of the file `uri` from its token `first` on."""
    if len(ids) and (int(ids.max()) >= vocab_size or int(ids.min()) < 0):
        wide = ids.astype(np.int64)
        place = int(np.argmax((wide >= vocab_size) | (wide < 0)))
        raise InputError(
            f"{uri}: token {first + place:,} has the id {wide[place]}, outside the model's "
            f"vocabulary of {vocab_size}; name the tokenizer that made the shard, or raise "
            "spec.model.shape.vocabSize"
        )


@dataclass(frozen=True)
class _Column:
    """An array in a file, which may be too large to load."""

    read: ReadRange
    start: int
    count: int
    width: int

    @property
    def end(self) -> int:
        return self.start + self.count * self.width

    def slice(self, first: int, stop: int) -> NDArray[np.int64]:
        stop = min(stop, self.count)
        if first >= stop:
            return np.empty(0, np.int64)
        content = self.read(self.start + first * self.width, self.start + stop * self.width)
        return np.frombuffer(content, f"<i{self.width}").astype(np.int64, copy=False)

    def between(self, low: int, high: int, top: int) -> tuple[int, NDArray[np.int64]]:
        """The values from `low` to below `high`, and the place of the first, in a column that
        rises from 0 to about `top`."""
        first, values = self._block_at(low, top)
        while first + len(values) < self.count and (not len(values) or values[-1] < high):
            have = first + len(values)
            values = np.append(values, self.slice(have, have + max(len(values), _SEARCH_BLOCK)))
        start, stop = values.searchsorted((low, high)).tolist()
        return first + start, values[start:stop]

    def _block_at(self, value: int, top: int) -> tuple[int, NDArray[np.int64]]:
        """A block that holds or borders on the first entry of at least `value`."""
        low, high, low_value, high_value = 0, self.count, 0, top
        probes = 0
        while True:
            probes += 1
            # Guessing by proportion takes about three reads. Halving bounds the worst case.
            span = max(high_value - low_value, 1)
            guess = low + (high - low) * (value - low_value) // span
            middle = guess if probes % 4 else (low + high) // 2
            first = max(low, min(middle - _SEARCH_BLOCK // 2, high - _SEARCH_BLOCK))
            block = self.slice(first, min(first + _SEARCH_BLOCK, high))
            if first > low and block[0] >= value:
                high, high_value = first, int(block[0])
            elif first + len(block) < high and block[-1] < value:
                low, low_value = first + len(block), int(block[-1])
            else:
                return first, block


class Index:
    """An .idx file, read by range."""

    def __init__(self, uri: str, size: int, read: ReadRange) -> None:
        self._uri = uri
        header = read(0, _HEADER.size) if size >= _HEADER.size else b""
        if not header.startswith(_MAGIC):
            raise self._bad("it does not start with the MMIDIDX header")
        _, version, code, sequences, documents = _HEADER.unpack(header)
        if version != 1:
            raise self._bad(f"its version is {version}, not 1")
        if code not in _DTYPES:
            raise self._bad(f"its type code {code} is not that of an integer")
        self.dtype: np.dtype[Any] = np.dtype(_DTYPES[code])
        self._lengths = _Column(read, _HEADER.size, sequences, 4)
        self._offsets = _Column(read, self._lengths.end, sequences, 8)
        self._documents = _Column(read, self._offsets.end, documents, 8)
        if size != self._documents.end:
            raise self._bad(f"it has {size:,} bytes, and its header says {self._documents.end:,}")

    @property
    def sequences(self) -> int:
        return self._lengths.count

    def sequence_starts(self, first: int, stop: int) -> NDArray[np.int64]:
        """The first token of each sequence from `first` to below `stop` that there is."""
        width: int = self.dtype.itemsize
        return self._offsets.slice(first, stop) // width

    def bin_size(self) -> int:
        """The size in bytes that the .bin must have."""
        count = self._lengths.count
        if not count:
            return 0
        offset, length = (
            self._offsets.slice(count - 1, count),
            self._lengths.slice(count - 1, count),
        )
        return int(offset[0]) + int(length[0]) * self.dtype.itemsize

    def check_entries(self) -> None:
        """Reads all of it: sequences must lie end to end, and documents must be in order."""
        offset = 0
        for first in range(0, self._lengths.count, _CHECK_BLOCK):
            sizes = self._lengths.slice(first, first + _CHECK_BLOCK) * self.dtype.itemsize
            ends = offset + np.cumsum(sizes)
            offsets = self._offsets.slice(first, first + _CHECK_BLOCK)
            if sizes.min() < 0 or not np.array_equal(offsets, ends - sizes):
                raise self._bad("its offsets do not follow from its lengths")
            offset = int(ends[-1])
        for first in range(0, self._documents.count, _CHECK_BLOCK):
            starts = self._documents.slice(first, first + _CHECK_BLOCK + 1)
            if np.diff(starts, prepend=0, append=self._lengths.count).min() < 0:
                raise self._bad("its documents are not in order")

    def document_starts(self, first: int, stop: int, tokens: int) -> NDArray[np.int64]:
        """Which tokens from `first` to below `stop` begin a document, in a shard of `tokens`."""
        width: int = self.dtype.itemsize
        sequence, offsets = self._offsets.between(first * width, stop * width, tokens * width)
        if not len(offsets):
            return offsets
        _, starts = self._documents.between(sequence, sequence + len(offsets), self._offsets.count)
        return offsets[starts - sequence] // width

    def _bad(self, reason: str) -> InputError:
        return InputError(f"{self._uri} is not a whole Megatron index: {reason}; write it again")
