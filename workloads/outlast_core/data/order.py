"""Which sample each row holds, as a source and an index there."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from outlast_core.data.mix import Mix, mix_by, phase_mix_by
from outlast_core.data.permutation import Permutation

Weights = Mapping[int, float]
"""By a source's place among the job's."""


class Change(NamedTuple):
    """What a phase does to the batches from one on."""

    batch: int
    size: int
    weights: Weights | None
    """None if the mix goes on."""


class _Stretch(NamedTuple):
    sources: Sequence[int]
    mix: Mix
    read_before: list[int]
    """By each of the job's sources."""


class TrainingOrder:
    """An endless mix of the sources. Each is shuffled anew whenever it has been read through."""

    def __init__(
        self,
        sizes: Sequence[int],
        weights: Sequence[float],
        seed: int,
        later: Mapping[int, Weights] = {},
    ) -> None:
        """`weights` are those of the first sources. `later` has other mixes, by first slot."""
        self._sizes, self._seed, self._later = sizes, seed, later
        self._starts = [0, *sorted(later)]
        self._stretches = [_Stretch(range(len(weights)), mix_by(weights), [0] * len(sizes))]

    def __getitem__(self, slot: int) -> tuple[int, int]:
        source, position = self.position(slot)
        size = self._sizes[source]
        epoch, offset = divmod(position, size)
        return source, Permutation(size, self._seed, source, epoch)[offset]

    def position(self, slot: int) -> tuple[int, int]:
        """The slot's source, and how many earlier slots that source had."""
        number = bisect_right(self._starts, slot) - 1
        while len(self._stretches) <= number:
            self._add_stretch()
        sources, mix, read_before = self._stretches[number]
        place, position = mix.draw(slot - self._starts[number])
        return sources[place], read_before[sources[place]] + position

    def _add_stretch(self) -> None:
        number, last = len(self._stretches), self._stretches[-1]
        start, read = self._starts[number], list(last.read_before)
        counts = last.mix.counts(start - self._starts[number - 1])
        for source, count in zip(last.sources, counts, strict=True):
            read[source] += count
        sources = sorted(weights := self._later[start])
        self._stretches.append(_Stretch(sources, phase_mix_by([weights[s] for s in sources]), read))


class BatchSlots:
    """Which slots of the order each batch has. Batches count from 1."""

    def __init__(self, size: int, changes: Sequence[Change]) -> None:
        self._batches, self._first_slots = [1], [range(size)]
        self.mixes: dict[int, Weights] = {}
        """By first slot."""
        for change in changes:
            start = self[change.batch].start
            self._batches.append(change.batch)
            self._first_slots.append(range(start, start + change.size))
            if change.weights:
                self.mixes[start] = change.weights

    def __getitem__(self, batch: int) -> range:
        number = bisect_right(self._batches, batch) - 1
        first = self._first_slots[number]
        start = first.start + (batch - self._batches[number]) * len(first)
        return range(start, start + len(first))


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
