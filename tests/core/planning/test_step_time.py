"""The time model, against the engine's schedule and against measurements."""

import csv
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from outlast_core.planning.candidates import split_layers
from outlast_core.planning.correction import Correction, correction_from
from outlast_core.planning.devices import known_gpu
from outlast_core.planning.layout import Layout
from outlast_core.planning.planner import plan_of
from outlast_core.planning.schedule import passes_of
from outlast_core.planning.step_time import (
    forward_seconds,
    pipeline_seconds,
    step_seconds,
    step_time,
)
from outlast_core.planning.workload import Workload
from tests.api.jobs import spec_with
from tests.core.planning.test_memory import case_of

MODEL = spec_with("model.preset=deepseek-llm-7b").model.architecture()
WORK = Workload(MODEL, 4096, 512, "bf16", known_gpu("h100-80gb"), 8)


def layout_with(dp=32, tp=1, stage_layers=(30,), **rest):
    return Layout(dp=dp, tp=tp, stage_layers=stage_layers, micro_batch_size=1, **rest)


def with_device(work, **changes):
    return replace(work, device=work.device.model_copy(update=changes))


def played(layout, count, head, handover):
    """When the schedule ends, if a layer takes a second and a backward pass two thirds of it."""
    last = layout.pp * layout.interleave - 1
    waiting = [passes_of(layout, stage, count)[::-1] for stage in range(layout.pp)]
    clocks, ends = [0.0] * layout.pp, {(False, -1, index): -handover for index in range(count)}
    while any(waiting):
        for stage, passes in enumerate(waiting):
            while passes:
                backward, chunk, index = passes[-1]
                place = chunk * layout.pp + stage
                ready = ends.get((backward, place + (1 if backward else -1), index))
                if backward and place == last:
                    ready = -handover
                if ready is None:
                    break
                size = layout.chunk_sizes(stage)[chunk] + head * (place == last)
                clocks[stage] = max(clocks[stage], ready + handover) + size * (1 + backward) / 3
                ends[backward, place, index] = clocks[stage]
                passes.pop()
    return max(clocks)


@given(
    layers=st.integers(16, 96),
    pp=st.integers(1, 8),
    chunks=st.integers(1, 8),
    count=st.integers(1, 24),
    handover=st.sampled_from([0, 0.05]),
)
def test_a_pipelines_time_is_near_that_of_playing_its_schedule(layers, pp, chunks, count, handover):
    work = replace(WORK, model=MODEL.model_copy(update={"layers": layers}))
    layout = layout_with(stage_layers=split_layers(work, pp), interleave=chunks if pp > 1 else 1)
    assume(chunks <= min(layout.stage_layers))
    head = work.head_flops / work.layer_flops
    expected = pytest.approx(played(layout, count, head, handover), rel=0.1)
    shape = layout.stage_layers, layout.interleave
    assert pipeline_seconds(*shape, count, 1, head, handover) == expected


def test_each_part_of_a_step_is_there_only_if_the_layout_has_it():
    def parts(layout):
        return {
            name for name, seconds in step_time(WORK, layout)._asdict().items() if seconds > 1e-9
        }

    plain = {"compute", "optimizer"}
    assert parts(layout_with(dp=1)) == plain
    assert parts(layout_with(dp=1, tp=2)) == plain | {"tensor"}
    assert parts(layout_with(dp=1, stage_layers=(16, 14))) == plain | {"pipeline"}
    assert parts(layout_with(dp=1, recompute="full")) == plain | {"recompute"}
    assert parts(layout_with(dp=2)) == plain | {"replicas"}
    assert parts(layout_with(dp=3)) == plain | {"replicas", "batch"}


def test_each_zero_stage_costs_more_and_overlap_hides_only_a_part():
    hidden, exposed = (
        [step_time(work, layout_with(zero=zero)).replicas for zero in (1, 2, 3)]
        for work in (WORK, with_device(WORK, hidden_share=0))
    )
    assert 0 < hidden[0] < hidden[1] < hidden[2]
    assert all(some < whole for some, whole in zip(hidden, exposed, strict=True))


def test_a_micro_batch_costs_only_the_rows_that_it_holds():
    def timed(size):
        layout = layout_with().model_copy(update={"micro_batch_size": size})
        return step_time(WORK, layout), forward_seconds(WORK, layout)

    # A replica has 16 rows: in one micro-batch, and in two.
    assert timed(64) == timed(16)
    assert timed(15) == timed(8)
    assert timed(15)[0].batch == 0


def test_the_one_measured_step_is_foretold():
    work = replace(WORK, model=MODEL.model_copy(update={"layers": 8}), global_batch_size=16)
    plan = plan_of(replace(work, workers_per_node=1), layout_with(dp=1, stage_layers=(8,)))
    assert plan.mfu == pytest.approx(0.609, rel=0.03)


@given(compute=st.floats(0.3, 1.3), network=st.floats(0.005, 0.1), zero=st.sampled_from([1, 2, 3]))
def test_timed_steps_tell_a_slow_network_from_slow_gpus(compute, network, zero):
    layout, truth = layout_with(zero=zero), Correction(compute, network=network)
    real = replace(WORK, device=truth.applied_to(WORK.device))
    step = step_seconds(real, layout)
    assume(step > 1.25 * Correction(compute).step_seconds(WORK, layout))
    found = correction_from(WORK, layout, step, forward_seconds(real, layout), Correction())
    assert found == pytest.approx(truth, rel=0.1)


def test_a_small_error_is_not_blamed_on_the_links():
    layout = layout_with()
    step, forward = step_seconds(WORK, layout), forward_seconds(WORK, layout)
    assert correction_from(WORK, layout, 1.1 * step, forward, Correction()) == (1, 1, 1)


@pytest.fixture
def published(shared):
    """Each run that was timed, with the stage split that Outlast would give it."""
    runs = {}
    with (shared / "layouts.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            work, layout = case_of(row)
            sizes = int(row["seq_len"]), int(row["global_batch"])
            work = replace(work, sequence_length=sizes[0], global_batch_size=sizes[1])
            stages = split_layers(work, layout.pp, layout.interleave)
            if row["outcome"] == "ran":
                runs[row["id"]] = row, work, layout.model_copy(update={"stage_layers": stages})
    return runs


def measured_seconds(row, work, layout):
    if row["step_s"]:
        return float(row["step_s"])
    if rate := row["tokens_per_s_per_gpu"]:
        return work.global_batch_size * work.sequence_length / float(rate) / layout.world_size
    return work.model_flops / (float(row["mfu_pct"]) / 100 * work.peak_flops * layout.world_size)


@pytest.mark.parametrize(
    ("source", "left_out", "hidden_share"),
    [
        ("layouts-", None, 0.8),
        ("dgxc-", None, 0.8),
        ("nemo-", None, 0.8),
        # From another page, and in FP8.
        ("megatron-", "megatron-llama3-70b-fp8", 0.8),
        # It has the layout of an eager run.
        ("titan-", "titan-8b-8-compiled", 0.8),
        # nanotron gathers the weights after the optimizer, beside no pass. The row is an outlier.
        ("nanotron-", "nanotron-80b-32", 0),
    ],
)
def test_a_sources_runs_rank_as_they_were_measured(published, source, left_out, hidden_share):
    measured, planned = {}, {}
    for name, (row, work, layout) in published.items():
        if name.startswith(source) and name != left_out:
            tokens = work.global_batch_size * work.sequence_length / layout.world_size
            measured[name] = tokens / measured_seconds(row, work, layout)
            planned[name] = tokens / step_seconds(
                with_device(work, hidden_share=hidden_share), layout
            )
    assert len(measured) > 1
    assert sorted(planned, key=planned.get) == sorted(measured, key=measured.get)


@pytest.mark.parametrize(("source", "hidden_share"), [("layouts-", 0), ("dgxc-", 0.8)])
def test_step_time_is_near_the_published_one(published, source, hidden_share):
    errors = [
        step_seconds(with_device(work, hidden_share=hidden_share), layout) / float(row["step_s"])
        for name, (row, work, layout) in published.items()
        if name.startswith(source)
    ]
    assert 0.85 < min(errors) <= max(errors) < 1.15
