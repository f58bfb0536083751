"""SFT and DPO give one result, whatever the packing, the layout and the resumes."""

import math

import pytest

from tests.train.jobs import ONE_PROCESS, make_layout
from tests.train.tuning import Chats, assert_same_tuning, make_tuning_job, tune

STOP = 3
THREE_WAYS = make_layout(dp=2, tp=2, stages=(2, 1))


@pytest.fixture(scope="module", params=["sft", "dpo"])
def unbroken(request, tmp_path_factory):
    job = make_tuning_job(request.param, steps=STOP + 20)
    return job, tune(tmp_path_factory.mktemp("unbroken"), job, ONE_PROCESS).results


def test_a_job_learns_and_only_dpo_has_rewards(unbroken):
    job, results = unbroken
    first, last = results[0], results[-1]
    assert last.validation_loss < results[9].validation_loss < first.loss
    if job.objective == "sft":
        assert (last.reward_margin, last.validation_reward_accuracy) == (None, None)
    else:
        assert (first.loss, first.reward_margin) == (pytest.approx(math.log(2), rel=1e-12), 0)
        assert last.reward_margin > 0
        assert last.reward_accuracy > 0.8


def test_a_resume_in_another_layout_changes_nothing(tmp_path, unbroken):
    job, expected = unbroken
    first = tune(tmp_path, job, THREE_WAYS, stop_at=STOP)
    second = tune(tmp_path, job, make_layout(dp=3, micro=1), first.last)
    assert [host.reference_batches for host in second.hosts] == [0, 0, 0]
    assert len(first.results + second.results) == len(expected)
    assert_same_tuning(first.results + second.results, expected)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
@pytest.mark.parametrize(
    ("layout", "size"),
    [
        pytest.param(make_layout(dp=2, stages=(1, 2)), 1, id="a-pipeline-with-no-sample"),
        pytest.param(make_layout(tp=2, micro=1, recompute="selective"), 7, id="padded-rows"),
        pytest.param(make_layout(micro=1, recompute="full"), 7, id="full-recompute"),
    ],
)
def test_no_split_changes_the_result(tmp_path, objective, layout, size):
    job = make_tuning_job(objective, steps=3, global_batch_size=size)
    samples = Chats(job, held_out=3)
    ours = tune(tmp_path / "ours", job, layout, samples=samples)
    theirs = tune(tmp_path / "theirs", job, ONE_PROCESS, samples=samples)
    assert_same_tuning(ours.results, theirs.results)


def test_bf16_stays_close_to_fp32_and_dpo_starts_at_exactly_ln_2(tmp_path, unbroken):
    job, expected = unbroken
    rounded = make_tuning_job(job.objective, steps=10, precision="bf16")
    results = tune(tmp_path, rounded, make_layout(dp=2)).results
    assert results[0].grad_norm != pytest.approx(expected[0].grad_norm, rel=1e-6)
    assert_same_tuning(results, expected, tolerance=3e-2)
    assert job.objective == "sft" or results[0].loss == pytest.approx(math.log(2), rel=1e-12)
