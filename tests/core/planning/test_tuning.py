"""The defaults and the layouts of jobs that start from given weights."""

import pytest

from outlast_api.errors import InputError
from outlast_core.data.prepared import PreparedData, PreparedSource, Shard, Version
from outlast_core.planning.devices import cpu_device, known_gpu
from outlast_core.planning.identity import first_difference
from outlast_core.planning.memory import memory_by_part
from outlast_core.planning.planner import plan_job, plan_layout
from outlast_core.planning.resolve import check_given_model, resolve_job
from outlast_core.weights.pinning import Pinned
from outlast_core.weights.source import WeightsSource
from tests.api.jobs import spec_with

H100 = known_gpu("h100-80gb")
SOURCE = WeightsSource(kind="hub", uri="hf://org/name", commit="0", entry="model.safetensors")


def model_of(size):
    return spec_with(model={"preset": f"deepseek-llm-{size}"}).model.architecture()


def tuning(kind, *changes):
    return spec_with(*changes, kind=kind, model={"weights": SOURCE.uri}, training=None)


def source(samples, each=500, weight=None):
    unread = Version(size=0, stamp="")
    shard = Shard(prefix="a", tokens=samples * each, samples=samples, bin=unread, idx=unread)
    return PreparedSource(field="", shards=[shard], weight=weight)


def resolved(spec, *sources, size="7b"):
    data = PreparedData(sequence_length=4096, sources=list(sources))
    return resolve_job(spec, data, Pinned(model_of(size), SOURCE, "", ()))


@pytest.mark.parametrize(
    ("kind", "size", "epochs", "batch", "rate"),
    [
        ("SFTJob", "7b", 4, 128, 1e-5),
        ("SFTJob", "67b", 2, 128, 5e-6),
        ("DPOJob", "7b", 1, 512, 5e-6),
        ("DPOJob", "67b", 1, 512, 5e-6),
    ],
)
def test_the_defaults_are_the_recipes(kind, size, epochs, batch, rate):
    job = resolved(tuning(kind), source(1_536_000), size=size)
    training = job.training
    assert (training.global_batch_size, training.learning_rate) == (batch, rate)
    assert training.steps * batch == epochs * 1_536_000
    assert training.learning_rate_at(training.warmup_steps) == rate
    assert training.learning_rate_at(training.steps) == pytest.approx(rate / 10)
    assert (job.weights, job.objective) == (SOURCE, kind[:3].lower())
    assert type(job).model_validate_json(job.model_dump_json()) == job


@pytest.mark.parametrize(
    ("pairs", "change", "batch", "steps"),
    [
        (3000, "training.seed=0", 30, 100),
        (300, "training.seed=0", 8, 38),
        (3, "training.seed=0", 3, 1),
        (300, "training.steps=5", 300, 5),
        (300, "training.globalBatchSize=512", 512, 1),
    ],
)
def test_little_data_gets_a_smaller_default_batch(pairs, change, batch, steps):
    training = resolved(tuning("DPOJob", change), source(pairs)).training
    assert (training.global_batch_size, training.steps) == (batch, steps)


def test_a_length_in_tokens_goes_by_the_samples_that_are_drawn():
    spec = tuning("DPOJob", "training={tokens: 1M, globalBatchSize: 10, beta: 0.3}")
    training = resolved(spec, source(9000, 100, weight=1), source(10, 900, weight=1)).training
    assert (training.steps, training.beta) == (1_000_000 // (10 * 500), 0.3)


def test_continued_pretraining_goes_on_at_about_the_rate_where_the_recipe_ends():
    spec = spec_with(model={"weights": SOURCE.uri})
    assert resolved(spec, source(100)).training.learning_rate == pytest.approx(4.2e-5, rel=0.02)


@pytest.mark.parametrize(
    ("change", "tokenizer_size", "message"),
    [
        ("parallelism.tp=3", 0, r"spec.parallelism.tp: 3 does not divide heads \(32\)"),
        ("parallelism.pp=31", 0, "spec.parallelism.pp: 31 stages are more than the 30 layers"),
        ("parallelism.pp=1", 102_401, "spec.model.tokenizer: it has 102401 tokens"),
    ],
)
def test_what_does_not_suit_the_weights_is_refused_by_field(change, tokenizer_size, message):
    with pytest.raises(InputError, match=message):
        check_given_model(
            tuning("SFTJob", "nodes.count=64", change), model_of("7b"), tokenizer_size
        )


def test_another_kind_or_beta_is_another_job():
    assert first_difference(tuning("SFTJob"), tuning("DPOJob")).startswith("kind is DPOJob, but")
    other = tuning("DPOJob", "training.beta=0.5")
    assert first_difference(tuning("DPOJob"), other).startswith("spec.training.beta is 0.5")


def test_short_conversations_are_planned_as_the_rows_that_they_fill():
    pins = "nodes.gpusPerNode=8", "parallelism={tp: 2, pp: 1, microBatchSize: 1, recompute: none}"
    spec = tuning("SFTJob", *pins, "training.globalBatchSize=512")
    packed = plan_job(spec, resolved(spec, source(10_000, each=512)), 1, H100)
    whole_rows = plan_layout(spec, model_of("7b"), 512 // 8, 1, H100)
    # Attention within short conversations costs a little less.
    assert 0.85 * whole_rows.step_seconds < packed.step_seconds < whole_rows.step_seconds


def test_a_micro_batch_has_room_for_a_whole_pair():
    def memory(kind, rows):
        pins = f"parallelism={{tp: 8, microBatchSize: {rows}, recompute: none}}"
        spec = tuning(kind, "nodes.gpusPerNode=8", pins)
        plan = plan_layout(spec, model_of("7b"), 64, 1, H100)
        return memory_by_part(plan.work, plan.layout, 0)["activations"]

    assert memory("SFTJob", 1) < memory("SFTJob", 2) <= memory("DPOJob", 1) < memory("DPOJob", 2)


def test_a_cpus_packed_rows_do_not_grow_with_the_micro_batch():
    def memory(rows):
        pins = f"parallelism={{microBatchSize: {rows}, recompute: none}}"
        spec = tuning("DPOJob", "data.sequenceLength=256", pins)
        return plan_layout(spec, model_of("7b"), 64, 1, cpu_device(2**40)).memory_bytes

    assert memory(2) < memory(4) == memory(64)
