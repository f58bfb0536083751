"""The CUDA path against the CPU's."""

import pytest
import torch
import torch.distributed as dist

from tests.train.jobs import (
    MODEL,
    ONE_PROCESS,
    assert_equal_states,
    assert_same_result,
    make_job,
    make_layout,
    run,
    train_rank,
    with_steps,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

WIDE = MODEL.model_copy(update={"hidden_size": 256, "ffn_size": 512, "init_std": 0.02})


def on_own_gpu(attempt, host, batches, device):
    return train_rank(attempt, host, batches, f"cuda:{dist.get_rank()}")


def run_on_gpus(folder, job, layout, start=None, **wishes):
    if layout.world_size > torch.cuda.device_count():
        pytest.skip(f"needs {layout.world_size} GPUs")
    return run(folder, job, layout, start, device="cuda", rank=on_own_gpu, **wishes)


@pytest.mark.parametrize(
    "layout",
    [
        make_layout(),
        make_layout(recompute="selective"),
        make_layout(dp=2),
        make_layout(tp=2),
        make_layout(stages=(2, 1)),
        make_layout(2, 2, (2, 1), recompute="full"),
    ],
    ids=lambda layout: f"{layout}, {layout.recompute}",
)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2)])
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_gpus_give_the_result_of_the_cpu(tmp_path, layout, precision, tolerance, masked):
    job = make_job(WIDE, masked, steps=8, length=64, learning_rate=3e-4)
    theirs = run(tmp_path, job, ONE_PROCESS).results
    job = make_job(WIDE, masked, steps=8, length=64, learning_rate=3e-4, precision=precision)
    assert_same_result(run_on_gpus(tmp_path, job, layout).results, theirs, tolerance)


def test_a_pinned_snapshot_holds_its_own_step_and_loads_on_either_device(tmp_path):
    job = make_job(WIDE, steps=8, learning_rate=3e-4)
    first = run_on_gpus(tmp_path, job, ONE_PROCESS, save_at=(2, 3, 4))
    checkpoint = first.checkpoints[3]
    assert_same_result(run(tmp_path, job, ONE_PROCESS, checkpoint).results, first.results)
    again = run_on_gpus(tmp_path, with_steps(job, 0), ONE_PROCESS, checkpoint)
    assert_equal_states(again.last, checkpoint)
