"""Which sample each row holds, as a source and an index there."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from outlast_core.data.mix import mix_by
from outlast_core.data.permutation import Permutation


class TrainingOrder:
    """An endless mix of the sources. Each is shuffled anew whenever it has been read through."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self._sizes = sizes
        self._seed = seed
        self._mix = mix_by(weights)

    def __getitem__(self, slot: int) -> tuple[int, int]:
        source, position = self._mix.draw(slot)
        size = self._sizes[source]
        epoch, offset = divmod(position, size)
        return source, Permutation(size, self._seed, source, epoch)[offset]


class ValidationOrder:
    """Up to `limit` distinct samples. No seed decides them, so that runs can be compared."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], limit: int) -> None:
        self._sizes = sizes
        counts = [0] * len(sizes)
        # What a small source cannot give falls to the others.
        while missing := min(limit, sum(sizes)) - sum(counts):
            unspent = [source for source, size in enumerate(sizes) if counts[source] < size]
            extras = mix_by([weights[source] for source in unspent]).counts(missing)
            for source, extra in zip(unspent, extras, strict=True):
                counts[source] = min(sizes[source], counts[source] + extra)
        self._starts = [0, *accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, row: int) -> tuple[int, int]:
        source = bisect_right(self._starts, row) - 1
        shuffle = Permutation(self._sizes[source], "validation", source)
        return source, shuffle[row - self._starts[source]]
