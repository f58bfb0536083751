import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_api.errors import InputError
from outlast_core.data.prepared import PreparedData, PreparedSource, Shard, TokenizerInfo, Version
from outlast_core.planning import scaling_laws
from outlast_core.planning.identity import first_difference
from outlast_core.planning.resolve import (
    estimate_batch_size,
    resolve_job,
    resolve_model,
    resolve_training,
)
from outlast_core.planning.resolved import ResolvedJob
from tests.api.jobs import spec_with

SHAPE_7B = {"shape": {"layers": 30, "hiddenSize": 4096, "heads": 32}}
SHAPE_67B = {"shape": {"layers": 95, "hiddenSize": 8192, "heads": 64, "kvHeads": 8}}


def resolved(*changes, epoch_samples=None, **sections):
    spec = spec_with(*changes, **sections)
    return resolve_training(spec, resolve_model(spec, 256), epoch_samples)


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (1e17, (2.338e-3, 106_190, 1.404e8, 7.123e8)),
        (1e20, (9.86e-4, 1_017_145, 5.251e9, 1.905e10)),
    ],
)
def test_the_laws_give_the_papers_values(compute, expected):
    paper = scaling_laws.PAPER
    laws = paper.learning_rate, paper.batch_tokens, paper.model_scale, paper.tokens
    assert [law.at(compute) for law in laws] == pytest.approx(expected, rel=5e-4)
    assert paper.optimal_tokens(expected[2]) == pytest.approx(expected[3], rel=1e-3)


@pytest.mark.parametrize(
    ("layers", "width", "scale"),
    [(8, 512, 352_321_536), (24, 2048, 9_663_676_416), (95, 8192, 497_276_682_240)],
)
def test_model_scale(layers, width, scale):
    spec = spec_with(model={"shape": {"layers": layers, "hiddenSize": width, "heads": 8}})
    assert scaling_laws.model_scale(spec.model.architecture(), 4096) == scale


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({"preset": "deepseek-llm-7b"}, (2304, 4.2e-4, 211_928)),
        ({"preset": "deepseek-llm-67b"}, (4608, 3.2e-4, 105_964)),
        (SHAPE_7B, (2252, 4.25e-4, 216_822)),
        (SHAPE_67B, (5043, 3.12e-4, 96_824)),
    ],
)
def test_two_trillion_tokens_follow_the_preset_else_the_law(model, expected):
    training = resolved(model=model, training={"tokens": "2T"})
    assert (training.global_batch_size, training.learning_rate, training.steps) == expected
    assert (training.warmup_steps, training.validation_every) == (2000, 1000)
    assert training.validation_samples == training.global_batch_size


def test_a_length_in_steps_gives_the_batch_of_the_same_run_in_tokens():
    by_tokens = resolved(model=SHAPE_7B, training={"tokens": "2T"})
    by_steps = resolved(model=SHAPE_7B, training={"steps": by_tokens.steps})
    assert by_steps.global_batch_size == pytest.approx(by_tokens.global_batch_size, abs=1)
    assert by_steps.learning_rate == by_tokens.learning_rate


def test_given_values_win():
    training = resolved(
        "training={steps: 50, globalBatchSize: 7, learningRate: 0.012345, validationEvery: 4}",
        "training.schedule.warmupSteps=0",
        model={"preset": "deepseek-llm-7b"},
    )
    assert (training.global_batch_size, training.learning_rate) == (7, 0.012345)
    assert (training.warmup_steps, training.validation_every) == (0, 4)


@pytest.mark.parametrize(("epochs", "steps"), [(1, 10), (1.1, 11), (1.11, 12), (0.001, 1)])
def test_epochs_round_up_to_whole_steps(epochs, steps):
    assert (
        resolved(training={"epochs": epochs, "globalBatchSize": 10}, epoch_samples=100).steps
        == steps
    )


def test_epochs_have_a_batch_but_no_steps_without_data():
    spec = spec_with(model={"preset": "deepseek-llm-7b"}, training={"epochs": 1})
    assert estimate_batch_size(spec, spec.model.architecture()) == 2304
    with pytest.raises(ValueError, match="size of the data"):
        resolve_training(spec, spec.model.architecture(), None)


@given(tokens=st.integers(1, 10**9), length=st.sampled_from([1, 64, 4096]))
def test_small_runs_get_sane_defaults(tokens, length):
    training = resolved(f"data.sequenceLength={length}", training={"tokens": tokens})
    step_tokens = training.global_batch_size * length
    assert (training.steps - 1) * step_tokens < tokens <= training.steps * step_tokens
    assert training.steps >= 100 or training.global_batch_size == 1
    assert training.global_batch_size >= 8 or tokens < 800 * length
    assert 1e-3 < training.learning_rate <= 2.34e-3
    assert training.warmup_steps < training.steps
    assert 1 <= training.validation_every <= training.steps


def test_the_vocabulary_holds_the_tokenizer():
    assert resolve_model(spec_with(), 258).vocab_size == 384
    with pytest.raises(InputError, match=r"spec.model.tokenizer: .* or a shape with vocabSize"):
        resolve_model(spec_with(), 0)
    with pytest.raises(InputError, match=r"spec.model.shape.vocabSize: .* 256 is too small"):
        resolve_model(spec_with("model.shape.vocabSize=256", model=SHAPE_7B), 258)


def test_a_job_takes_its_epoch_and_vocabulary_from_the_data():
    version = Version(size=1, stamp="a")
    shard = Shard(prefix="/corpus", tokens=6401, bin=version, idx=version)
    data = PreparedData(
        sequence_length=64,
        tokenizer=TokenizerInfo(size=1000, begin_id=None, end_id=0),
        sources=[PreparedSource(field="spec.data.sources[0]", shards=[shard])],
    )
    spec = spec_with("data.sequenceLength=64", training={"epochs": 2, "globalBatchSize": 8})
    job = resolve_job(spec, data)
    assert (job.training.steps, job.model.vocab_size) == (25, 1024)
    assert ResolvedJob.model_validate_json(job.model_dump_json()) == job


def rates(training, *steps):
    return [training.learning_rate_at(step) / training.learning_rate for step in steps]


def test_the_67b_drops_its_rate_after_the_papers_token_counts():
    training = resolved(model={"preset": "deepseek-llm-67b"}, training={"tokens": "2T"})
    # Steps 84,772 and 95,368 are the ones that pass 80% and 90% of the run.
    steps = 1, 1000, 2000, 84_772, 84_773, 95_368, 95_369, 105_964
    assert rates(training, *steps) == pytest.approx([0.0005, 0.5, 1, 1, 0.316, 0.316, 0.1, 0.1])


def test_a_decay_point_is_read_as_a_decimal():
    schedule = {"warmupSteps": 0, "decayPoints": [{"at": 0.07, "factor": 0.5}]}
    assert rates(resolved(training={"steps": 100, "schedule": schedule}), 1, 7, 8) == [1, 1, 0.5]


def test_cosine_and_constant():
    cosine = resolved(training={"steps": 70, "schedule": {"type": "cosine", "warmupSteps": 10}})
    # At a third, a half and two thirds of the way, the cosine is 1/2, 0 and -1/2.
    assert rates(cosine, 5, 10, 30, 40, 50, 70) == pytest.approx([0.5, 1, 0.775, 0.55, 0.325, 0.1])
    constant = resolved(training={"steps": 100, "schedule": {"type": "constant"}})
    assert rates(constant, 5, 10, 100) == pytest.approx([0.5, 1, 1])


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ("training.seed=1", "spec.training.seed is 1, but was 0"),
        ("model.preset=small", 'spec.model.preset is "small", but was "tiny"'),
        ("training.learningRate=0.1", "spec.training.learningRate is 0.1, but was not set"),
        ("training.optimizer.beta2=0.9", "spec.training.optimizer.beta2 is 0.9, but was 0.95"),
        ("data.sources[0].uri=b", 'spec.data.sources[0].uri is "b", but was "corpus"'),
        ("data.sources[1].uri=b", 'spec.data.sources[1] is {"uri": "b", "textField": "text"}, but'),
    ],
)
def test_a_difference_in_the_result_is_named_with_both_values(change, sentence):
    assert first_difference(spec_with(), spec_with(change)).startswith(sentence)


def test_labels_machines_and_spelling_make_no_difference():
    stored = spec_with(training={"tokens": "2M"})
    changes = "nodes.count=4", "parallelism.pp=2", "checkpoint.keep=9", "output=elsewhere"
    given = spec_with(*changes, "data.sources[0].name=web", training={"tokens": 2e6, "seed": 0})
    assert first_difference(stored, given) is None
