"""A keyed permutation that needs no table, in Python's integers so that no library changes it."""

import hashlib
import struct

_WORD = 2**64 - 1
_ROUNDS = 8


class Permutation:
    """A shuffle of `range(size)`: a Feistel network, applied until its result is in range."""

    def __init__(self, size: int, *key: int | str) -> None:
        self._size = size
        # Halves of one or two bits would favour some orders of a short range.
        self._half_bits = max(3, ((size - 1).bit_length() + 1) // 2)
        digest = hashlib.sha512("/".join(map(str, key)).encode()).digest()
        self._round_keys: tuple[int, ...] = struct.unpack(f"<{_ROUNDS}Q", digest)

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._size:
            raise IndexError(index)
        bits = self._half_bits
        left, right = divmod(index, 1 << bits)
        while True:
            for key in self._round_keys:
                mixed = (right ^ key) * 0xBF58476D1CE4E5B9 & _WORD
                mixed = (mixed ^ mixed >> 29) * 0x94D049BB133111EB & _WORD
                left, right = right, left ^ mixed >> (64 - bits)
            index = left << bits | right
            if index < self._size:
                return index
