"""Jobs with phases, on sources that are only records. `/data/N` has N samples."""

from outlast_api.validation import parse_job
from outlast_core.data.order import BatchSlots, TrainingOrder
from outlast_core.data.prepared import PreparedData, PreparedSource, Shard, Version, first_weights
from outlast_core.planning.course import on_course
from outlast_core.planning.resolve import resolve_job
from outlast_core.planning.source_keys import named, training_sources
from tests.jobs import small_job

LENGTH = 32
_FILE = Version(size=0, stamp="")


def sources(weights):
    """From a weight, or None, for each size."""
    return [{"uri": f"/data/{size}", "weight": weight} for size, weight in weights.items()]


def spec_of(output="/runs/a", first=None, **training):
    job = small_job(output, steps=100)
    job["spec"]["model"]["shape"]["vocabSize"] = 300
    job["spec"]["data"] = {"sequenceLength": LENGTH, "sources": sources(first or {50: None})}
    job["spec"]["training"] |= training
    return parse_job(job).spec


def prepared(named_sources):
    def record(key, path, source):
        tokens = int(source.uri.rpartition("/")[2]) * LENGTH + 1
        shard = Shard(prefix=source.uri, tokens=tokens, bin=_FILE, idx=_FILE)
        return PreparedSource(field=path, key=key, weight=source.weight, shards=[shard])

    return {key: record(key, *each) for key, each in named_sources.items()}


def course_of(spec):
    first = prepared(named("", spec.data.sources))
    data = PreparedData(sequence_length=LENGTH, sources=list(first.values()))
    return on_course(spec, resolve_job(spec, data), prepared(training_sources(spec)))


def reader_of(job):
    """Gives a batch's samples, each as its source's size and its index there."""
    training, sizes = job.training, [source.samples(LENGTH) for source in job.data.sources]
    slots = BatchSlots(training.global_batch_size, training.changes())
    order = TrainingOrder(sizes, first_weights(job.data.sources, sizes), training.seed, slots.mixes)
    return lambda batch: [(sizes[s], index) for s, index in map(order.__getitem__, slots[batch])]


def steps_of(job):
    """Each step's rate and samples."""
    read, training = reader_of(job), job.training
    steps = range(1, training.steps + 1)
    return [(training.learning_rate_at(step), read(training.batch_at(step))) for step in steps]
