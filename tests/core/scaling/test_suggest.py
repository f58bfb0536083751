"""`outlast scaling suggest`, and the arithmetic behind it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast_api.jobfile import load_job
from outlast_api.model_spec import ModelSpec, Shape
from outlast_core.planning.resolve import resolve_training
from outlast_core.planning.scaling_laws import PAPER, model_scale
from outlast_core.scaling.shapes import shape_near
from tests.jobs import small_job, write_job

KEYS = "learningRate", "batchTokens", "flopsPerToken", "tokens"


def architecture(shape):
    return ModelSpec(shape=shape).architecture()


@pytest.mark.parametrize(
    ("flops", "expected"),
    [
        ("1e17", (2.338e-3, 106_190, 1.404e8, 7.123e8)),
        ("1e20", (9.860e-4, 1_017_145, 5.251e9, 1.905e10)),
    ],
)
def test_it_gives_the_recipes_values_and_does_not_warn(outlast, flops, expected):
    found = outlast("scaling", "suggest", "--flops", flops, "--json").json
    assert [found[key] for key in KEYS] == pytest.approx(expected, rel=4e-4)
    assert round(found["batchTokens"]) == expected[1]
    assert found["flopsPerToken"] * found["tokens"] / float(flops) == pytest.approx(1.00012)
    assert found["warnings"] == []


@pytest.mark.parametrize(
    ("layers", "width", "scale", "rate", "sequences"),
    [(30, 4096, 42_278_584_320, 4.25e-4, 2252), (95, 8192, 497_276_682_240, 3.12e-4, 5043)],
)
def test_the_laws_for_the_papers_two_models(layers, width, scale, rate, sequences):
    assert model_scale(architecture(Shape(layers=layers, hiddenSize=width, heads=8)), 4096) == scale
    assert PAPER.learning_rate.at(scale * 2e12) == pytest.approx(rate, abs=5e-7)
    assert round(PAPER.batch_tokens.at(scale * 2e12) / 4096) == sequences


@pytest.mark.parametrize(
    ("layers", "width", "scale", "ratios"),
    [
        (8, 512, 352_321_536, (0.43, 1.32)),
        (12, 768, 962_592_768, (0.53, 1.02)),
        (24, 1024, 3_019_898_880, (0.60, 0.81)),
        (24, 2048, 9_663_676_416, (0.75, 0.88)),
        (32, 4096, 45_097_156_608, (0.857, 0.91)),
        (40, 5120, 85_563_801_600, (0.88, 0.92)),
        (80, 8192, 418_759_311_360, (0.92, 0.94)),
    ],
)
def test_the_papers_table_of_model_scales(layers, width, scale, ratios):
    assert model_scale(architecture(Shape(layers=layers, hiddenSize=width, heads=8)), 4096) == scale
    inner = 12 * layers * width**2
    found = 6 * inner / scale, 6 * (inner + 102_400 * width) / scale
    assert found == pytest.approx(ratios, abs=0.005)


@settings(max_examples=100)
@given(st.floats(7.5, 13), st.sampled_from([128, 1024, 4096]))
def test_a_shape_is_valid_and_near_its_scale(digits, length):
    shape = Shape.model_validate(shape_near(10**digits, length).model_dump())
    assert model_scale(architecture(shape), length) == pytest.approx(10**digits, rel=0.12)


@pytest.mark.parametrize("flops", ["1e12", "1e17", "1e22"])
def test_the_job_is_valid_has_a_plan_and_has_the_defaults_of_any_job(outlast, flops):
    Path("job.yaml").write_text(outlast("scaling", "suggest", "--flops", flops).out)
    assert outlast("validate", "job.yaml").status == 0
    planned = outlast("plan", "job.yaml", "--json").json
    assert planned["days"] <= 30
    spec = load_job(Path("job.yaml")).spec
    model, training = spec.model.architecture(), spec.training
    assert model_scale(model, 4096) * training.tokens == pytest.approx(float(flops), rel=1e-3)
    unset = ["spec.training.learningRate=null", "spec.training.globalBatchSize=null"]
    default = resolve_training(load_job(Path("job.yaml"), unset).spec, model, None)
    assert default.learning_rate == training.learning_rate
    assert default.global_batch_size == training.global_batch_size


@pytest.mark.parametrize(("flops", "words"), [("3e23", "1,000 times more"), ("1e14", "times less")])
def test_it_says_when_it_extrapolates_far(outlast, flops, words):
    answer = outlast("scaling", "suggest", "--flops", flops)
    assert words in answer.err
    assert "# Warning: extrapolates far" in answer.out


def test_gpus_and_days_give_a_job_that_ends_in_time(outlast):
    wish = "--gpus", 64, "--days", 10, "--gpu", "a100-80gb"
    Path("job.yaml").write_text(outlast("scaling", "suggest", *wish).out)
    planned = outlast("plan", "job.yaml", "--json", "--gpu", "a100-80gb").json
    assert planned["nodes"] == 8
    assert 9 < planned["days"] <= 10


def test_it_keeps_a_jobs_data_and_the_text_of_its_names(outlast, tmp_path):
    job = small_job("out")
    job["spec"]["data"]["sources"][0]["name"] = "no"
    answer = outlast("scaling", "suggest", "--flops", "1e12", "--like", write_job(tmp_path, job))
    assert 'name: "no"' in answer.out
    Path("elsewhere").mkdir()
    (path := Path("elsewhere/job.yaml")).write_text(answer.out)
    ours, theirs = load_job(path).spec, load_job(Path("job.yaml")).spec
    assert (ours.data, ours.output, ours.nodes) == (theirs.data, theirs.output, theirs.nodes)
    assert (ours.model.init_std, ours.training.steps) == (0.05, None)
    assert outlast("plan", path).status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give either --flops"),
        ("--flops 1e20 --days 3", "give either --flops"),
        ("--flops lots", "--flops: expected a number"),
        ("--flops nan", "--flops: expected 1e+09 to"),
        ("--days 3", "--days needs --gpus"),
        ("--days -1 --gpus 8", "--days: expected more than 0"),
        ("--days 3 --gpus 12", "--gpus: 12 is not a whole number of nodes"),
        ("--flops 1e20 --gpu tpu", "unknown GPU"),
        ("--flops 1e20 --fit none.json", "none.json: cannot read the fit"),
        ("--flops 1e20 --fit other.json", "is not what `outlast scaling fit --json` prints"),
    ],
)
def test_a_mistake_gets_a_message(outlast, arguments, message):
    Path("other.json").write_text(json.dumps({"a": 0.5}))
    answer = outlast("scaling", "suggest", *arguments.split())
    assert (answer.status, answer.out) == (2, "")
    assert message in answer.err


def test_it_loads_nothing_heavy():
    program = (
        "import sys; from outlast.main import app; "
        "app(['scaling', 'suggest', '--flops', '1e20'], standalone_mode=False); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "ray", "s3fs", "pyarrow", "matplotlib", "tokenizers"} & set(loaded)
