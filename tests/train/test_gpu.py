"""The CUDA path against the CPU's."""

import logging
import re
import tempfile
import threading
import time
import warnings
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from outlast_train.engine.self_test import check_arithmetic
from outlast_train.model import kernels
from outlast_train.parallel.waiting import waiting, waits_for_peers
from tests.train.jobs import (
    MODEL,
    ONE_PROCESS,
    Counting,
    assert_equal_states,
    assert_same_result,
    make_job,
    make_layout,
    on_own_gpu,
    run,
    with_steps,
)
from tests.train.ranks import on_ranks
from tests.train.test_kernels import assert_same_function
from tests.train.tuning import Chats, make_tuning_job, tune

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

WIDE = MODEL.model_copy(update={"hidden_size": 256, "ffn_size": 512, "init_std": 0.02})


def run_on_gpus(folder, job, layout, start=None, **wishes):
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
        make_layout(dp=2, zero=3, recompute="selective"),
        make_layout(2, 1, (2, 1), micro=1, zero=2, interleave=2),
    ],
    ids=lambda layout: f"{layout}, ZeRO {layout.zero}, {layout.recompute}",
)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2)])
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_gpus_give_the_result_of_the_cpu(shm_path, layout, precision, tolerance, masked):
    job = make_job(WIDE, masked, steps=8, length=64, learning_rate=3e-4)
    theirs = run(shm_path, job, ONE_PROCESS).results
    job = make_job(WIDE, masked, steps=8, length=64, learning_rate=3e-4, precision=precision)
    assert_same_result(run_on_gpus(shm_path, job, layout).results, theirs, tolerance)


def noting_waits(attempt, host, batches, device):
    """Notes, for each step, the files whose lines made the host wait for the GPU."""

    def step_done(result):
        host.results.append(result)
        waits = [each for each in heard if "synchronizing CUDA operation" in str(each.message)]
        host.waits.append([Path(each.filename).name for each in waits])
        heard.clear()

    host.waits, host.step_done = [], step_done
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        on_own_gpu(attempt, host, batches, device)
    del host.step_done
    return host


@pytest.mark.parametrize("objective", ["pretrain", "sft", "dpo"])
def test_details_cost_no_wait_for_the_gpu_and_are_those_of_the_cpu(shm_path, objective):
    job = make_tuning_job(objective, WIDE, steps=5, learning_rate=2e-5)
    data = Counting(length=job.data.sequence_length) if objective == "pretrain" else Chats(job)
    ours = tune(shm_path / "gpu", job, make_layout(), None, data, noting_waits, device="cuda")
    (host,) = ours.hosts
    # The first step loads the weights, and the last validates. The reduction is in audit.py.
    assert host.waits[1:-1] == [["audit.py"]] * 3
    theirs = tune(shm_path / "cpu", job, ONE_PROCESS, None, data)
    assert_same_result(ours.results, theirs.results)
    assert all(len(result.details.source_losses) > 1 for result in ours.results)
    timed = {phase for result in ours.results for phase in result.details.phase_seconds}
    assert timed >= {"data", "passes", "reduce", "snapshot", "update"}
    assert host.vitals.memory_bytes > 16 * WIDE.layers * 3 * WIDE.hidden_size * WIDE.ffn_size


def with_warnings(attempt, host, batches, device):
    logging.getLogger("outlast").addHandler(heard := BufferingHandler(100))
    on_own_gpu(attempt, host, batches, device)
    host.warnings = [record.getMessage() for record in heard.buffer]
    return host


def warnings_of_sound_snapshots(folder):
    """Each must hold its own step, and load on either device."""
    job = make_job(WIDE, steps=8, learning_rate=3e-4)
    first = run(folder, job, ONE_PROCESS, device="cuda", rank=with_warnings, save_at=(2, 3, 4))
    checkpoint = first.checkpoints[3]
    assert_same_result(run(folder, job, ONE_PROCESS, checkpoint).results, first.results)
    again = run_on_gpus(folder, with_steps(job, 0), ONE_PROCESS, checkpoint)
    assert_equal_states(again.last, checkpoint)
    return first.hosts[0].warnings


def test_a_snapshot_in_memory_is_pinned(shm_path):
    assert warnings_of_sound_snapshots(shm_path) == []


def test_a_file_that_cuda_cannot_pin_is_named_once_and_still_written():
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as on_disk:
        (warning,) = warnings_of_sound_snapshots(on_disk)
    assert re.search(r"cannot pin .*memory-0 .* folder in memory", warning)


def on_gpu(function, *constants):
    return lambda *inputs: function(*(each.cuda() for each in (*inputs, *constants))).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("heads", "size", "table_rows"), [(3, 6, 1), (20, 80, 3), (32, 128, 1)])
def test_the_fused_kernels_give_torchs_results(dtype, heads, size, table_rows):
    shape = 3, 17, heads, size
    assert_same_function(
        on_gpu(kernels.swiglu), lambda a, b: functional.silu(a) * b, dtype, shape, shape, scale=3
    )
    turns = (torch.arange(table_rows * 17 * size // 2).view(table_rows, 17, 1, -1) * 1j).exp()
    tables = torch.cat([turns.real] * 2, -1), torch.cat([-turns.imag, turns.imag], -1)

    def turned(heads):
        pairs = torch.complex(*heads.chunk(2, -1)) * turns
        return torch.cat([pairs.real, pairs.imag], -1)

    assert_same_function(on_gpu(kernels.rotate, *tables), turned, dtype, shape)
    logits = (5 * torch.randn(9, heads * size + 4001)).to("cuda", dtype)
    peaks = logits.amax(1, keepdim=True).float()
    powers = (logits.double() - peaks).exp()
    torch.testing.assert_close(kernels.exponentiate(logits, peaks), powers.sum(1, True).float())
    torch.testing.assert_close(logits, powers.to(dtype))


def test_a_sound_gpu_passes_its_self_test():
    check_arithmetic(torch.device("cuda"))


def waiting_while_rank_1_hangs(where, queued):
    """As another thread sees it, once neither rank's host can go on."""
    values, seen = torch.ones(8, device="cuda"), []
    torch.cuda._sleep(1)
    values.add_(1)
    dist.all_reduce(values)
    values.sum().item()
    watcher = threading.Timer(1, lambda: seen.append(waits_for_peers()))
    watcher.start()
    if dist.get_rank() == 1 and where == "host":
        watcher.join()
        time.sleep(1)
    elif dist.get_rank() == 1:
        torch.cuda._sleep(6 * 10**9)
    with waiting():
        dist.all_reduce(values)
    for _ in range(queued):
        values.add_(1)
    values.sum().item()
    return seen


@pytest.mark.parametrize("queued", [0, 5000], ids=["idle", "launch queue full"])
@pytest.mark.parametrize("where", ["host", "device"])
def test_the_rank_that_hangs_is_the_one_that_does_not_wait(where, queued):
    seen = on_ranks(2, waiting_while_rank_1_hangs, where, queued, backend="nccl")
    assert seen == [[True], [False]]
