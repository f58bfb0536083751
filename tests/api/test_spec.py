import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_api.errors import InputError
from outlast_api.job import PretrainSpec
from outlast_api.quantities import parse_seconds
from outlast_api.validation import parse_job
from tests.api.jobs import MINIMAL, spec_with


@pytest.mark.parametrize(
    ("preset", "ffn_size", "layer", "total"),
    [
        ("deepseek-llm-7b", 11008, 202_383_360, 6_910_365_696),
        ("deepseek-llm-67b", 22016, 692_076_544, 67_425_001_472),
    ],
)
def test_presets_have_the_published_sizes(preset, ffn_size, layer, total):
    model = spec_with(model={"preset": preset}).model.architecture()
    assert (model.ffn_size, model.layer_parameters, model.parameters) == (ffn_size, layer, total)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("training.learningRat=1", "training.learningRat: unknown field; did you mean learningR"),
        ("data.sequence_length=1", "data.sequence_length: unknown field; did you mean sequenceL"),
        ("data.sources[0].path=x", "data.sources[0].path: unknown field; expected uri, name"),
        ("output=null", "output: is required"),
        ("output=''", "output: should have at least 1 character"),
        ("output=' '", "output: should not be blank"),
        ('output="a\\0b"', "output: should not hold a control character"),
        ("output=s3:/runs/a", "output: a URI needs two slashes, as in s3://"),
        ("tracking.wandb.entity=lab", "tracking.wandb.project: is required"),
        ("tracking.wandb.project=lab/llm", "tracking.wandb.project: "),
        ("tracking.wandb={project: a, apiKey: b}", "tracking.wandb.apiKey: unknown field"),
        ("tracking.wandb={project: a, tags: ['']}", "tracking.wandb.tags[0]: should have at least"),
        ("tracking.wandb={project: a, baseUrl: wandb.test}", "tracking.wandb.baseUrl: "),
        ("tracking.wandb={project: a, baseUrl: 'https://a:b@c.test'}", "tracking.wandb.baseUrl: "),
        ("nodes=3", "nodes: should be a mapping of fields, not 3"),
        ("data.sources=[]", "data.sources: should have at least 1 item"),
        ("data.sources=corpus", "data.sources: should be a valid list"),
        ("data.sources=[corpus]", "data.sources[0]: should be a mapping of fields"),
        ("data.sources[1]={uri: b, weight: 1}", "data.sources[0].weight: give a weight for every"),
        ("data.sources[0].weight=0", "data.sources[0].weight: should be greater than 0"),
        ("data.sources=[{uri: a, name: x}, {uri: b, name: x}]", "data.sources[1].name: x is used"),
        ("data.maskBetweenDocuments=1", "data.maskBetweenDocuments: should be a valid boolean"),
        ("model.preset=deepseek-7b", "model.preset: should be 'tiny'"),
        ("model.shape={layers: 1, hiddenSize: 8, heads: 2}", "model: give exactly one of preset"),
        ("model={shape: {layers: 1, hiddenSize: 10, heads: 2}}", "model.shape.heads: 2 heads do"),
        (
            "model={shape: {layers: 1, hiddenSize: 8, heads: 4, kvHeads: 3}}",
            "model.shape.kvHeads: 3 does not divide heads (4)",
        ),
        ("training.steps=true", "training.steps: should be a valid integer, not True"),
        ("training.steps=0", "training.steps: should be greater than or equal to 1"),
        ("training.tokens=1M", "training: give exactly one of tokens, steps and epochs"),
        ("training={tokens: 2Ti}", "training.tokens: expected a count such as"),
        ('training={tokens: "2T\\n"}', "training.tokens: expected a count such as"),
        ("training={tokens: 0}", "training.tokens: should be greater than or equal to 1"),
        ("training={tokens: 2.5}", "training.tokens: 2.5 is not a whole number"),
        ("training.learningRate=.nan", "training.learningRate: should be a finite number"),
        ("training.precision=fp16", "training.precision: should be 'bf16' or 'fp32'"),
        (
            "training.schedule.decayPoints=[{at: 0.9, factor: 0.3}, {at: 0.8, factor: 0.1}]",
            "training.schedule.decayPoints: each point must come after",
        ),
        ("nodes.min=2", "nodes.min: 2 is more than count (1)"),
        ("nodes={gpusPerNode: 8, workersPerNode: 2}", "nodes.workersPerNode: a GPU node runs"),
        ("parallelism.tp=3", "parallelism.tp: 3 does not divide heads (4)"),
        ("parallelism.tp=4", "parallelism.tp: 4 does not divide kvHeads (2)"),
        ("parallelism.pp=5", "parallelism.pp: 5 stages are more than the 4 layers"),
        ("parallelism.pp=2", "parallelism: tp 1 and pp 2 need 2 workers"),
        ("parallelism={pp: 2, interleave: 3}", "parallelism.interleave: 3 chunks in each of 2"),
        ("parallelism.zero=4", "parallelism.zero: should be 1, 2 or 3"),
        ("checkpoint.maxInterval=300", "checkpoint.maxInterval: expected a duration"),
        ("checkpoint.maxInterval=0s", "checkpoint.maxInterval: must be longer than zero"),
    ],
)
def test_a_bad_field_gives_one_line_with_its_path(change, message):
    with pytest.raises(InputError) as error:
        spec_with(change)
    assert str(error.value).startswith(f"spec.{message}")
    assert "\n" not in str(error.value)


def test_each_bad_section_gets_a_line():
    with pytest.raises(InputError) as error:
        spec_with("nodes.count=0", "checkpoint.keep=0")
    paths = [line.partition(":")[0] for line in str(error.value).splitlines()]
    assert paths == ["spec.nodes.count", "spec.checkpoint.keep"]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("2T", 2 * 10**12), ("1.1B", 1_100_000_000), ("300K", 300_000), ("2e12", 2 * 10**12)],
)
def test_token_counts_are_powers_of_a_thousand(text, tokens):
    assert spec_with(f"training={{tokens: {text}}}").training.tokens == tokens


@pytest.mark.parametrize(("text", "seconds"), [("5m", 300), ("1h30m", 5400), ("250ms", 0.25)])
def test_durations(text, seconds):
    assert parse_seconds(text) == seconds


def test_a_spec_survives_being_stored():
    spec = spec_with("training={tokens: 2T}", "nodes.gpusPerNode=8", "parallelism.tp=2")
    assert PretrainSpec.model_validate_json(spec.model_dump_json()) == spec


def test_what_kubectl_prints_is_a_job():
    metadata = {"name": "test", "uid": "1", "generation": 2}
    job = parse_job({**MINIMAL, "metadata": metadata, "status": {"phase": "Running"}})
    assert job.spec == spec_with()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["uri", "tokens", "sources", "tp", 1]), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(st.sampled_from(["model", "data", "training", "nodes", "parallelism", "output"]), VALUES)
def test_any_value_is_accepted_or_refused_by_path(section, value):
    try:
        outcome = parse_job({**MINIMAL, "spec": {**MINIMAL["spec"], section: value}}).kind
    except InputError as error:
        outcome = str(error)
    assert outcome == "PretrainJob" or outcome.startswith(f"spec.{section}")
