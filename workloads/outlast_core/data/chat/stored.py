"""Samples in Megatron shards. A sequence is a conversation, and a pair is two in a row.

A target is stored as the complement of its id. So one read gives tokens and mask, and a
pretraining job that is pointed at these shards refuses them.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from outlast_core import storage
from outlast_core.data.files import CONCURRENT_READS, blaming
from outlast_core.data.megatron import check_ids
from outlast_core.data.order import BatchSlots, Change, TrainingOrder, ValidationOrder
from outlast_core.data.prepared import PreparedData, PreparedSource, first_weights
from outlast_core.data.samples import Conversation, Sample, SampleId, Samples
from outlast_core.data.stream import OpenShard

STORED_TYPE = np.dtype("<i4")
# A process keeps the places of 16 million samples, and reads those of further ones again.
_BLOCK_SAMPLES = 2**12
_KEPT_BLOCKS = 2**12


def stored_form(conversation: Conversation) -> NDArray[np.int32]:
    tokens = conversation.tokens
    return np.where(conversation.is_target, ~tokens, tokens).astype(STORED_TYPE)


def open_samples(
    data: PreparedData,
    output: str,
    *,
    seed: int,
    global_batch_size: int,
    vocab_size: int,
    validation_samples: int,
    changes: Sequence[Change] = (),
) -> Samples:
    """Reads nothing until samples are asked for, and holds no file or thread between calls."""
    training = StoredSet(data.sources, output, vocab_size)
    validation = StoredSet(data.validation, output, vocab_size)
    slots = BatchSlots(global_batch_size, changes)
    return _StoredSamples(training, validation, seed, slots, validation_samples)


class StoredSet:
    def __init__(self, sources: list[PreparedSource], output: str, vocab_size: int) -> None:
        self._sources = sources
        self._output = output
        self._vocab_size = vocab_size
        self._firsts = [[0, *accumulate(s.samples or 0 for s in src.shards)] for src in sources]
        self._is_local = all(storage.is_local(s.shards[0].files(output)[0][0]) for s in sources)
        self._shard = lru_cache(None)(self._open_shard)
        self._block = lru_cache(_KEPT_BLOCKS)(self._read_block)
        self.sizes = [firsts[-1] for firsts in self._firsts]
        self.weights = first_weights(sources, self.sizes)

    def lengths(self, ids: Sequence[SampleId]) -> NDArray[np.int64]:
        return np.array(self._each(self._length, ids), np.int64)

    def read(self, ids: Sequence[SampleId]) -> list[Sample]:
        return self._each(self._sample, ids)

    def _each[Result](
        self, work: Callable[[int, int], Result], ids: Sequence[SampleId]
    ) -> list[Result]:
        def blamed(sample: SampleId) -> Result:
            with blaming(f"{self._sources[sample[0]].field}.uri"):
                return work(*sample)

        if self._is_local:
            return list(map(blamed, ids))
        with ThreadPoolExecutor(CONCURRENT_READS) as pool:
            return list(pool.map(blamed, ids))

    def _length(self, source: int, index: int) -> int:
        _, bounds = self._locate(source, index)
        return bounds[-1] - bounds[0]

    def _sample(self, source: int, index: int) -> Sample:
        shard, bounds = self._locate(source, index)
        first, width = bounds[0], STORED_TYPE.itemsize
        stored = np.frombuffer(shard.bin.read(first * width, bounds[-1] * width), STORED_TYPE)
        is_target = stored < 0
        tokens = np.where(is_target, ~stored, stored).astype(np.int64)
        check_ids(tokens, self._vocab_size, shard.bin.uri, first)
        parts = (slice(start - first, stop - first) for start, stop in pairwise(bounds))
        return tuple(Conversation(tokens[part], is_target[part]) for part in parts)

    def _locate(self, source: int, index: int) -> tuple[OpenShard, list[int]]:
        """The sample's shard, and where its conversations start there and the last one ends."""
        if not 0 <= index < self.sizes[source]:
            raise IndexError((source, index))
        number = bisect_right(self._firsts[source], index) - 1
        block, offset = divmod(index - self._firsts[source][number], _BLOCK_SAMPLES)
        shard, each = self._shard(source, number)
        bounds = self._block(source, number, block)[offset * each : (offset + 1) * each + 1]
        return shard, bounds.tolist()

    def _open_shard(self, source: int, number: int) -> tuple[OpenShard, int]:
        """With the number of conversations in each of its samples."""
        recorded = self._sources[source].shards[number]
        shard = OpenShard(recorded, self._output)
        assert recorded.samples
        return shard, shard.index.sequences // recorded.samples

    def _read_block(self, source: int, number: int, block: int) -> NDArray[np.int64]:
        shard, each = self._shard(source, number)
        size = _BLOCK_SAMPLES * each
        starts = shard.index.sequence_starts(block * size, (block + 1) * size + 1)
        return np.append(starts, shard.tokens)


class _StoredSamples:
    def __init__(
        self, training: StoredSet, validation: StoredSet, seed: int, slots: BatchSlots, limit: int
    ) -> None:
        self.training = training
        self.validation = validation
        self._slots = slots
        self._training_order = TrainingOrder(training.sizes, training.weights, seed, slots.mixes)
        self._validation_order = ValidationOrder(validation.sizes, validation.weights, limit)

    def training_ids(self, batch: int) -> list[SampleId]:
        return [self._training_order[slot] for slot in self._slots[batch]]

    def validation_ids(self) -> list[SampleId]:
        return [self._validation_order[row] for row in range(len(self._validation_order))]
