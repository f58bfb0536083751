"""The dry run against real tensors, and the planner against the dry run."""

import random
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from outlast_core.planning.devices import cpu_device, known_gpu
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import fullest_stage, peak_bytes, tensor_bytes
from outlast_core.planning.planner import plan_layout
from outlast_core.planning.workload import Workload
from outlast_train.dry_run.allocations import counting_allocations
from outlast_train.dry_run.pretence import fake_world
from outlast_train.dry_run.step import dry_run, prepare_step
from outlast_train.model import context, fused, kernels
from tests.api.jobs import spec_with

GIB = 2**30
H100 = known_gpu("h100-80gb")
PRETRAIN, SFT, DPO = range(3)


def workload(size, layers, conversations=PRETRAIN, batch=512):
    model = spec_with(f"model.preset=deepseek-llm-{size}").model.architecture(0)
    model = model.model_copy(update={"layers": layers})
    return Workload(model, 4096, batch, "bf16", H100, 8, conversations > 0, conversations)


def layout_of(dp, tp, stage_layers, micro_batch_size=1, **rest):
    return Layout(
        dp=dp, tp=tp, stage_layers=stage_layers, micro_batch_size=micro_batch_size, **rest
    )


def error_of_planner(work, layout):
    stage = fullest_stage(work, layout)
    return tensor_bytes(work, layout, stage) / dry_run(work, layout, stage).peak_bytes - 1


def test_storages_count_once_and_only_while_they_have_memory():
    with counting_allocations() as allocations:
        first = torch.empty(1000, device="meta")
        view, second = first[:10], first + 1
        assert allocations.alive == 8000
        second.untyped_storage().resize_(0)
        del first
        assert allocations.alive == 4000
        del view
    assert (allocations.alive, allocations.peak) == (0, 8000)


@pytest.mark.parametrize(
    ("conversations", "layout"),
    [(PRETRAIN, layout_of(2, 2, (1, 1), 4, zero=3)), (DPO, layout_of(2, 1, (2,), 2))],
)
def test_fake_tensors_weigh_what_real_ones_do(conversations, layout, monkeypatch):
    monkeypatch.setattr(kernels, "_onednn_is_faster", lambda: False)
    model = spec_with().model.architecture(256).model_copy(update={"layers": 2})
    work = Workload(model, 32, 64, "fp32", cpu_device(GIB), 1, conversations > 0, conversations)
    fake, cpu = dry_run(work, layout, 0), torch.device("cpu")
    with fake_world(layout, 0, cpu), counting_allocations() as real:
        take_step = prepare_step(work, layout, cpu)
        real.reset_peak()
        take_step(fake.micro_batches)
    assert fake.peak_bytes == pytest.approx(real.peak, rel=0.01)


@pytest.mark.parametrize("layout", [layout_of(2, 1, (1, 1)), layout_of(1, 1, (2, 2), interleave=2)])
def test_a_few_micro_batches_reach_the_peak_of_a_whole_step(layout):
    work = workload("7b", sum(layout.stage_layers), batch=8 * layout.dp)
    short = dry_run(work, layout, 0)
    assert short.micro_batches <= 4
    assert short.peak_bytes == pytest.approx(dry_run(work, layout, 0, 8).peak_bytes, rel=0.005)


def test_both_agree_with_the_run_on_an_h100():
    """docs/benchmarks.md gives its memory, which includes CUDA's own."""
    work, layout = workload("7b", 8, batch=16), layout_of(1, 1, (8,))
    assert peak_bytes(work, layout) / GIB == pytest.approx(47.1, rel=0.02)
    assert 47.1 - 2 < dry_run(work, layout, 0).peak_bytes / GIB < 47.1


@pytest.mark.parametrize("on_gpu", [True, False])
def test_a_dry_run_takes_its_devices_kernels_and_leaves_torch_as_it_was(on_gpu, monkeypatch):
    kernels_of_gpu = [(fused, name) for name in ("swiglu", "rotate", "exponentiate")]
    spies = []
    for owner, name in [*kernels_of_gpu, (context, "varlen_attn")]:
        spies.append(Mock(wraps=getattr(owner, name)))
        monkeypatch.setattr(owner, name, spies[-1])
    device = H100 if on_gpu else cpu_device(GIB)
    work = replace(workload("7b", 1, SFT), device=device, sequence_length=64)
    dry_run(work, layout_of(1, 8, (1,)), 0)
    assert [spy.called for spy in spies] == [on_gpu] * 4
    fake = torch.empty(1, device="meta")
    assert not any([fake.is_cuda, fake.is_cpu, torch.distributed.is_initialized()])


@pytest.mark.parametrize(
    ("size", "conversations", "batch", "layout"),
    [
        ("67b", PRETRAIN, 512, layout_of(8, 2, (2, 2), recompute="selective", interleave=2)),
        ("7b", PRETRAIN, 512, layout_of(6, 1, (4,), 4, recompute="full", zero=2)),
        ("7b", SFT, 32, layout_of(8, 1, (4,), 4)),
        ("67b", DPO, 512, layout_of(8, 4, (4,), 2, zero=3)),
    ],
)
def test_the_planner_is_near_the_dry_run(size, conversations, batch, layout):
    work = workload(size, sum(layout.stage_layers), conversations, batch)
    assert abs(error_of_planner(work, layout)) < 0.1


@pytest.mark.long
@pytest.mark.parametrize("seed", range(16))
def test_the_planner_is_near_the_dry_run_in_any_layout(seed):
    pick = random.Random(seed).choice
    pp, dp, size = pick([1, 2, 3]), pick([1, 6, 8, 16]), pick([1, 2, 4])
    layout = layout_of(
        dp,
        pick([1, 2, 4, 8]),
        (8,) * pp,
        size,
        recompute=pick(["none", "selective", "full"]),
        zero=pick([1, 2, 3]),
        interleave=pick([1, 2, 3]) if pp > 1 else 1,
    )
    kind, batch = pick([PRETRAIN, SFT, DPO]), dp * size * pick([1, 2, 5, 64])
    assert abs(error_of_planner(workload(pick(["7b", "67b"]), 8 * pp, kind, batch), layout)) < 0.1


@pytest.mark.long
@pytest.mark.parametrize("kind", ["PretrainJob", "SFTJob", "DPOJob"])
@pytest.mark.parametrize(("size", "nodes"), [("7b", 2), ("67b", 64)])
def test_the_planner_is_near_the_dry_run_in_its_own_choice(size, nodes, kind):
    spec = spec_with(f"model.preset=deepseek-llm-{size}", "nodes.gpusPerNode=8", kind=kind)
    plan = plan_layout(spec, spec.model.architecture(0), 2304, nodes, H100)
    assert abs(error_of_planner(plan.work, plan.layout)) < 0.1
