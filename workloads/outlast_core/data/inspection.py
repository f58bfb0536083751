"""The samples of any one step, each with where it comes from."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from outlast_core.data.chat.stored import StoredSet
from outlast_core.data.order import BatchSlots, TrainingOrder
from outlast_core.data.prepared import PreparedSource, Shard, first_weights
from outlast_core.data.samples import Conversation, Sample
from outlast_core.data.stream import TokenStream
from outlast_core.planning.resolved import ResolvedJob


class Drawn(NamedTuple):
    row: int
    source: int
    sample: int
    """Its index in the source."""
    epoch: int
    """Of that source, from 1."""
    shard: str
    """The URI of the .bin file in which it starts."""
    offset: int
    """Its first token there, or for a conversation or a pair its index there."""
    content: Sample


def samples_of_step(job: ResolvedJob, output: str, step: int) -> Iterator[Drawn]:
    training, sources, length = job.training, job.data.sources, job.data.sequence_length
    sizes = [source.samples(length) for source in sources]
    slots = BatchSlots(training.global_batch_size, training.changes())
    order = TrainingOrder(sizes, first_weights(sources, sizes), training.seed, slots.mixes)
    read = _window_reader(job, output) if job.objective == "pretrain" else _chat_reader(job, output)
    for row, slot in enumerate(slots[training.batch_at(step)]):
        (source, index), (_, position) = order[slot], order.position(slot)
        shard, offset = _place(sources[source], index, length)
        epoch = position // sizes[source] + 1
        uri = shard.files(output)[0][0]
        yield Drawn(row, source, index, epoch, uri, offset, read(source, index))


def _window_reader(job: ResolvedJob, output: str) -> Callable[[int, int], Sample]:
    length = job.data.sequence_length
    streams = [TokenStream(source, output, job.model.vocab_size) for source in job.data.sources]

    def read(source: int, index: int) -> Sample:
        tokens = np.empty(length + 1, np.int64)
        streams[source].read(index * length, tokens)
        return (Conversation(tokens, np.arange(length + 1) > 0),)

    return read


def _chat_reader(job: ResolvedJob, output: str) -> Callable[[int, int], Sample]:
    stored = StoredSet(job.data.sources, output, job.model.vocab_size)
    return lambda source, index: stored.read([(source, index)])[0]


def _place(source: PreparedSource, index: int, sequence_length: int) -> tuple[Shard, int]:
    is_text = source.shards[0].samples is None
    offset = index * sequence_length if is_text else index
    for shard in source.shards:
        if offset < (size := shard.tokens if is_text else shard.samples or 0):
            break
        offset -= size
    return shard, offset
