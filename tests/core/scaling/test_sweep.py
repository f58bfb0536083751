"""`outlast scaling sweep`, and `fit` on what its jobs leave."""

import math
import re
from collections import defaultdict
from pathlib import Path

import pytest

from outlast_api.jobfile import load_jobs
from outlast_core.output.history import read_history
from outlast_core.planning.resolve import resolve_training
from outlast_core.planning.scaling_laws import PAPER, model_scale
from outlast_core.scaling.sweep import WAVE_LABEL
from tests.jobs import assert_same_result, small_job, write_job
from tests.runtime.local_run import outlast as whole_run

EXAMPLE = Path(__file__).parents[3] / "examples/pretrain-7b.yaml"
BY_THE_LAWS = [
    f"--set=spec.training.{field}=null" for field in ("globalBatchSize", "learningRate", "schedule")
]


@pytest.fixture
def sweep(outlast):
    def jobs(base, *options):
        answer = outlast("scaling", "sweep", base, *options)
        assert answer.status == 0, answer.err
        Path("sweep.yaml").write_text(answer.out)
        return [link.job for link in load_jobs(Path("sweep.yaml"))]

    return jobs


def as_if_alone(jobs):
    """Each job's model and training, by its output."""
    runs = {}
    for job in jobs:
        parent = job.spec.model.from_checkpoint
        model = runs[parent.output][0] if parent else job.spec.model.architecture()
        runs[job.spec.output] = model, resolve_training(job.spec, model, None)
    return runs


def flops_of(model, training):
    return model_scale(model, 4096) * training.steps * training.global_batch_size * 4096


def test_each_budget_gets_sizes_around_the_laws(sweep):
    jobs, scales = sweep(EXAMPLE, "--flops", "1e17,3e17,1e18", *BY_THE_LAWS), defaultdict(set)
    for model, training in as_if_alone(jobs).values():
        scales[float(f"{flops_of(model, training):.2g}")].add(model_scale(model, 4096))
        assert model.vocab_size == 102_400
    assert scales.keys() == {1e17, 3e17, 1e18}
    for flops, tried in scales.items():
        assert len(tried) == 5
        assert abs(math.log2(sorted(tried)[2] / PAPER.model_scale.at(flops))) < 0.7
    assert len({job.spec.training.validation_samples for job in jobs} - {None}) == 1
    assert all(re.fullmatch("[a-z0-9][-a-z0-9]{,62}", job.metadata.name) for job in jobs)


@pytest.mark.parametrize("grid", ["isoflop", "batch-rate"])
def test_a_branch_takes_over_only_steps_that_it_would_have_taken(sweep, grid):
    model = "--set=spec.model.preset=small"
    jobs = sweep(EXAMPLE, "--flops", "1e17,1e18,3e17", "--grid", grid, model, *BY_THE_LAWS)
    runs, waves = as_if_alone(jobs), {}
    for job in jobs:
        parent = job.spec.model.from_checkpoint
        waves[job.spec.output] = int(job.metadata.labels[WAVE_LABEL])
        assert waves[job.spec.output] == 1 + (waves[parent.output] if parent else 0)
        if parent:
            (_, ours), (_, theirs) = runs[job.spec.output], runs[parent.output]
            assert parent.step == min(theirs.decays())
            assert ours.global_batch_size == theirs.global_batch_size
            for step in 1, theirs.warmup_steps, parent.step:
                assert ours.learning_rate_at(step) == theirs.learning_rate_at(step)
    assert len(jobs) == (15 if grid == "isoflop" else 75)
    assert sum(wave > 1 for wave in waves.values()) >= len(jobs) / 2


@pytest.mark.parametrize("option", ["--no-branch", "--set=spec.training.schedule.type=cosine"])
def test_runs_may_stand_alone(sweep, option):
    jobs = sweep(EXAMPLE, "--flops", "1e17,3e17", *BY_THE_LAWS, option)
    assert [job.spec.model.is_new for job in jobs] == [True] * 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--flops 1e17,1.1e17", "too close"),
        ("--flops 1e17,", "expected a number"),
        ("--flops 1e15", "a run needs 20"),
        ("--flops 1e22,1e23 --grid batch-rate --points 8", "128 jobs"),
        ("--flops 1e20 --set spec.data.validation=null", "spec.data.validation: is required"),
        ("--flops 1e20 --set spec.model={weights:\tsome}", "random weights"),
    ],
)
def test_a_mistake_gets_a_message(outlast, options, message):
    answer = outlast("scaling", "sweep", EXAMPLE, *options.split(" "))
    assert (answer.status, answer.out) == (2, "")
    assert message in answer.err


@pytest.mark.long
def test_a_sweep_runs_and_its_branch_has_the_result_of_a_run_from_the_start(
    sweep, outlast, tmp_path
):
    job = small_job("runs")
    job["spec"]["training"]["schedule"] = {"warmupSteps": 2}
    base, options = write_job(tmp_path, job), ("--flops", "1e9,2e9", "--points", 1)
    grid = *options, "--grid", "batch-rate", "--set", "spec.training.globalBatchSize=4"
    short, branch = sweep(base, *grid)
    assert whole_run("run", tmp_path / "sweep.yaml").returncode == 0
    _, alone = sweep(base, *grid, "--no-branch", "--set", "spec.output=alone")
    assert whole_run("run", tmp_path / "sweep.yaml", "--job", alone.metadata.name).returncode == 0
    steps, unbroken = read_history(branch.spec.output), read_history(alone.spec.output)
    assert steps[0]["step"] == math.ceil(0.8 * short.spec.training.steps) + 1
    assert_same_result(steps, unbroken[-len(steps) :])
    [bits] = steps[-1]["validationBitsPerByteBySource"].values()
    assert bits == pytest.approx(unbroken[-1]["validationBitsPerByte"], rel=1e-4)
    assert "2 runs at 2 budgets" in outlast("scaling", "fit", "runs").err
