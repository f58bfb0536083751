"""Any layout, and any chain of layouts, gives the result of one process."""

from itertools import permutations

import pytest
import torch

from outlast_api.training_spec import Optimizer, Schedule
from tests.train.jobs import (
    MODEL,
    ONE_PROCESS,
    assert_equal_states,
    assert_same_result,
    make_job,
    make_layout,
    rewritten,
    run,
    whole_state,
)
from tests.train.tampering import rewrite_tensors

JOB = make_job(steps=26)
STOP = 6
LAYOUTS = {
    "dp2-tp2-pp2": make_layout(dp=2, tp=2, stages=(2, 1)),
    "dp3": make_layout(dp=3),
    "uneven-stages": make_layout(stages=(1, 2)),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run(tmp_path_factory.mktemp("reference"), JOB, ONE_PROCESS, save_at=(STOP,))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Each layout's run up to a stop, whose snapshot is the second in the same memory."""
    folder = tmp_path_factory.mktemp("stopped")
    return {
        name: run(folder, JOB, layout, save_at=(2,), stop_at=STOP)
        for name, layout in LAYOUTS.items()
    }


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_result_of_one_process(tmp_path, reference, name):
    results = run(tmp_path, JOB, LAYOUTS[name]).results
    assert [result.step for result in results] == list(range(1, 27))
    assert results[-1].loss < 0.9 * results[0].loss
    assert_same_result(results, reference.results)


@pytest.mark.parametrize(("before", "after"), list(permutations(LAYOUTS, 2)))
def test_a_run_resumes_in_another_layout(tmp_path, reference, stopped, before, after):
    assert stopped[before].results[-1].step == STOP
    checkpoint = stopped[before].last
    assert_equal_states(rewritten(tmp_path, JOB, LAYOUTS[after], checkpoint), checkpoint)
    resumed = run(tmp_path, JOB, LAYOUTS[after], checkpoint).results
    assert [result.step for result in resumed] == list(range(STOP + 1, STOP + 21))
    assert_same_result(stopped[before].results + resumed, reference.results)


def test_a_resume_in_the_same_layout_changes_no_bit(tmp_path, reference):
    resumed = run(tmp_path, JOB, ONE_PROCESS, reference.checkpoints[STOP])
    assert_equal_states(resumed.last, reference.last)


@pytest.mark.parametrize("zeroed", ["first_moment", "second_moment", "nothing"])
def test_the_check_fails_on_zeroed_moments(tmp_path, reference, zeroed):
    checkpoint = rewrite_tensors(
        tmp_path,
        reference.checkpoints[STOP],
        lambda state: {key: value * (not key.startswith(zeroed)) for key, value in state.items()},
    )
    results = run(tmp_path, JOB, ONE_PROCESS, checkpoint).results
    if zeroed == "nothing":
        assert_same_result(results, reference.results)
    else:
        with pytest.raises(AssertionError, match="the results differ"):
            assert_same_result(results, reference.results)


@pytest.mark.parametrize("name", LAYOUTS)
def test_initial_weights_are_the_same_in_any_layout(tmp_path, name):
    assert_equal_states(
        rewritten(tmp_path, JOB, LAYOUTS[name]), rewritten(tmp_path, JOB, ONE_PROCESS)
    )


@pytest.mark.parametrize(
    ("layout", "rows"),
    [
        pytest.param(make_layout(dp=3), 2, id="a-replica-with-no-rows"),
        pytest.param(make_layout(dp=2, tp=2, stages=(1, 2)), 1, id="a-pipeline-with-no-rows"),
        pytest.param(make_layout(dp=2, stages=(1, 1, 1), micro=1), 5, id="fewer-rows-than-stages"),
        pytest.param(make_layout(dp=2, stages=(0, 3, 0)), 9, id="stages-with-no-layer"),
        pytest.param(make_layout(micro=3), 7, id="a-ragged-micro-batch"),
        pytest.param(make_layout(tp=2, recompute="selective"), 7, id="selective-recompute"),
        pytest.param(make_layout(2, 2, (2, 1), recompute="full"), 7, id="full-recompute"),
    ],
)
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_clipped_gradients_do_not_depend_on_the_split(tmp_path, layout, rows, masked):
    clip = 0.01
    job = make_job(
        steps=3, global_batch_size=rows, masked=masked, optimizer=Optimizer(gradientClip=clip)
    )
    ours, theirs = (
        run(tmp_path, job, each, save_at=(1,)) for each in (layout, make_layout(micro=rows))
    )
    assert_same_result(ours.results, theirs.results)
    gradients, expected = (_first_gradients(each) for each in (ours, theirs))
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-6 * clip)
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
    assert ours.results[0].grad_norm > 10 * clip
    assert norm.item() == pytest.approx(clip, rel=1e-4)


def _first_gradients(finished):
    """After one step, the first moment is the clipped gradient times 1 - beta1."""
    state = whole_state(finished.checkpoints[1])
    return {key: value / 0.1 for key, value in state.items() if key.startswith("first_moment")}


def test_pieces_may_be_empty(tmp_path):
    model = MODEL.model_copy(update={"hidden_size": 4, "heads": 2, "kv_heads": 2, "ffn_size": 3})
    job, layout = make_job(model, steps=4), make_layout(dp=3, tp=2)
    first = run(tmp_path, job, layout, stop_at=2)
    second = run(tmp_path, job, layout, first.last)
    assert_same_result(first.results + second.results, run(tmp_path, job, ONE_PROCESS).results)


@pytest.mark.parametrize("layout", [make_layout(), *LAYOUTS.values()], ids=["one", *LAYOUTS])
def test_bf16_stays_close_to_fp32(tmp_path, reference, layout):
    results = run(tmp_path, make_job(steps=10, precision="bf16"), layout).results
    assert results[0].loss != pytest.approx(reference.results[0].loss, rel=1e-6)
    assert_same_result(results, reference.results, tolerance=2e-2)


def test_the_schedule_goes_on_after_each_resume(tmp_path):
    job = make_job(steps=20, warmup_steps=5, schedule=Schedule())
    unbroken = run(tmp_path, job, ONE_PROCESS)
    factors = [0.2, 0.4, 0.6, 0.8, *[1] * 12, 0.316, 0.316, 0.1, 0.1]
    rates = [result.learning_rate for result in unbroken.results]
    assert rates == pytest.approx([3e-3 * factor for factor in factors])
    checkpoint = None
    for stop in (3, 16, 18, None):
        checkpoint = run(tmp_path, job, ONE_PROCESS, checkpoint, stop_at=stop).last
    assert_equal_states(checkpoint, unbroken.last)
