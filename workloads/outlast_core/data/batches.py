"""A pretraining job's batches."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from outlast_core import storage
from outlast_core.data.batch import Batch, Batches
from outlast_core.data.files import CONCURRENT_READS
from outlast_core.data.order import BatchSlots, Change, TrainingOrder, ValidationOrder
from outlast_core.data.prepared import PreparedData, PreparedSource, first_weights
from outlast_core.data.stream import TokenStream


def open_batches(
    data: PreparedData,
    output: str,
    *,
    seed: int,
    global_batch_size: int,
    vocab_size: int,
    validation_samples: int,
    changes: Sequence[Change] = (),
) -> Batches:
    """Reads nothing until rows are asked for, and holds no file or thread between calls."""
    training = _Sources(data, data.sources, output, vocab_size)
    validation = _Sources(data, data.validation, output, vocab_size)
    slots = BatchSlots(global_batch_size, changes)
    return _PretrainBatches(training, validation, seed, slots, validation_samples)


def is_remote(data: PreparedData, output: str) -> bool:
    """Whether any rows come from a store."""
    shards = (source.shards[0] for source in (*data.sources, *data.validation))
    return not all(storage.is_local(shard.files(output)[0][0]) for shard in shards)


class _Sources:
    def __init__(
        self, data: PreparedData, sources: list[PreparedSource], output: str, vocab_size: int
    ) -> None:
        self._length = data.sequence_length
        self._masked = data.mask_between_documents
        self._streams = [TokenStream(source, output, vocab_size) for source in sources]
        self.sizes = [source.samples(self._length) for source in sources]
        self.weights = first_weights(sources, self.sizes)

    def batch(self, samples: list[tuple[int, int]]) -> Batch:
        windows = np.empty((len(samples), self._length + 1), np.int64)
        begins = np.zeros(windows.shape, np.bool_)

        def fill(row: int) -> None:
            source, index = samples[row]
            marks = begins[row] if self._masked else None
            self._streams[source].read(index * self._length, windows[row], marks)

        if all(stream.is_local for stream in self._streams):
            for row in range(len(samples)):
                fill(row)
        else:
            with ThreadPoolExecutor(CONCURRENT_READS) as pool:
                list(pool.map(fill, range(len(samples))))

        shape = len(samples), self._length
        positions = np.tile(np.arange(self._length, dtype=np.int64), (len(samples), 1))
        segments = np.zeros(shape, np.int64)
        if self._masked:
            begins[:, 0] = False
            np.cumsum(begins[:, :-1], axis=1, out=segments)
            positions -= np.maximum.accumulate(positions * begins[:, :-1], axis=1)
        return Batch(
            tokens=windows[:, :-1].copy(),
            targets=windows[:, 1:].copy(),
            weights=np.ones(shape, np.float32),
            positions=positions,
            segments=segments,
            sample_ids=np.array(samples, np.int64).reshape(len(samples), 2),
        )


class _PretrainBatches:
    def __init__(
        self, training: _Sources, validation: _Sources, seed: int, slots: BatchSlots, held_out: int
    ) -> None:
        self._training = training
        self._validation = validation
        self._slots = slots
        self._training_order = TrainingOrder(training.sizes, training.weights, seed, slots.mixes)
        self._validation_order = ValidationOrder(validation.sizes, validation.weights, held_out)

    @property
    def validation_rows(self) -> int:
        return len(self._validation_order)

    def training(self, step: int, rows: range) -> Batch:
        first = self._slots[step].start
        return self._training.batch([self._training_order[first + row] for row in rows])

    def validation(self, rows: range) -> Batch:
        return self._validation.batch([self._validation_order[row] for row in rows])
