"""The memory model on its own, and against published runs."""

import csv
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_api.architecture import Architecture
from outlast_core.planning.candidates import split_layers
from outlast_core.planning.devices import known_gpu
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import (
    USABLE_SHARE,
    fits,
    fullest_stage,
    memory_by_part,
    peak_bytes,
)
from outlast_core.planning.token_memory import kept_bytes
from outlast_core.planning.workload import Workload
from tests.api.jobs import spec_with

MODEL = spec_with("model.preset=deepseek-llm-7b").model.architecture(0)


@st.composite
def cases(draw):
    pp, each = draw(st.integers(1, 6)), draw(st.integers(3, 6))
    longer = draw(st.integers(0, pp - 1))
    layout = Layout(
        dp=draw(st.integers(1, 40)),
        tp=draw(st.sampled_from([1, 2, 8])),
        stage_layers=(each,) * (pp - 1 - longer) + (each + 1,) * longer + (each,),
        micro_batch_size=draw(st.integers(1, 4)),
        recompute=draw(st.sampled_from(["none", "selective", "full"])),
        zero=draw(st.integers(1, 3)),
        interleave=draw(st.integers(1, 3)) if pp > 1 else 1,
    )
    model = MODEL.model_copy(update={"layers": sum(layout.stage_layers)})
    batch, conversations = draw(st.integers(1, 2000)), draw(st.integers(0, 2))
    device = known_gpu("a100-40gb")
    return Workload(model, 4096, batch, "bf16", device, 8, conversations > 0, conversations), layout


@given(cases())
def test_the_peak_is_the_sum_of_the_fullest_stages_parts(case):
    work, layout = case
    stages = [memory_by_part(work, layout, stage) for stage in range(layout.pp)]
    assert all(size > 0 for parts in stages for size in parts.values())
    totals = [sum(parts.values()) for parts in stages]
    assert peak_bytes(work, layout) == max(totals) == totals[fullest_stage(work, layout)]
    assert fits(work, layout) == (max(totals) <= USABLE_SHARE * work.device.memory_bytes)


def test_each_zero_stage_needs_less_and_a_short_step_holds_fewer_micro_batches():
    def parts(batch=2048, **changes):
        work = Workload(MODEL, 4096, batch, "bf16", known_gpu("h200"), 8)
        layout = Layout(dp=8, tp=1, stage_layers=(10, 10, 10), micro_batch_size=1, **changes)
        return memory_by_part(work, layout, 0)

    one, two, three = (sum(parts(zero=zero).values()) for zero in (1, 2, 3))
    assert one > two > three
    assert parts(batch=8)["activations"] < 0.4 * parts()["activations"]
    assert parts(interleave=2)["activations"] > parts()["activations"]


@pytest.fixture
def published(shared):
    with (shared / "layouts.csv").open(encoding="utf-8") as file:
        return [(row, *case_of(row)) for row in csv.DictReader(file)]


def case_of(row):
    size = {key: int(value) for key, value in row.items() if value.isdigit()}
    model = Architecture(
        hidden_size=size["hidden"],
        # As many parameters as GPT's FFN, which has two matrices of four times the width.
        ffn_size=size.get("ffn", size["hidden"] * 8 // 3),
        vocab_size=size["vocab"],
        kv_heads=size.get("kv_heads", size["heads"]),
        **{key: size[key] for key in ("layers", "heads")},
    )
    device = known_gpu(f"{row['gpu_type']}-80gb")
    if size.get("gpu_memory_gb", 80) != 80:
        device = device.model_copy(update={"memory_bytes": size["gpu_memory_gb"] * 10**9})
    # To memory, context parallel peers are replicas that each take a part of every sequence.
    cp = size.get("cp", 1)
    work = Workload(model, size["seq_len"] // cp, size["global_batch"] * cp, "bf16", device, 8)
    return work, Layout(
        dp=size["dp"] * cp,
        tp=size["tp"],
        stage_layers=(model.layers // size["pp"],) * size["pp"],
        micro_batch_size=size.get("micro_batch", 1),
        recompute=row["recompute"] or "none",
        zero=size.get("zero") or 1,
        interleave=size.get("vpp", 1),
    )


def bytes_in_their_engine(row, work, layout):
    """Ours, with the differences that docs/memory.md names."""
    parts = memory_by_part(work, layout, fullest_stage(work, layout))
    states = 2 * work.model.hidden_size * work.value_bytes  # of a token, at a layer's two norms
    more = 0
    if row["id"].startswith("layouts-"):
        parts["gradients"] = parts.get("gradients", 0) / 2
    if "unfused RMSNorm" in row["notes"] and layout.recompute == "none":
        more += 2 * states
    if row["sequence_parallel"] == "no":
        more += states * (1 - 1 / layout.tp)
    if row["id"].startswith(("megatron-", "nemo-", "dgxc-", "nanotron-")):
        more -= states * (1 - 1 / layout.tp)
    if row["id"].startswith("nanotron-"):
        # The gate's activation, which Outlast computes again.
        more += work.value_bytes * work.model.ffn_size / layout.tp
    parts["activations"] *= 1 + more / kept_bytes(work, layout.tp, layout.recompute)
    return sum(parts.values())


def test_what_ran_out_of_memory_elsewhere_does_not_fit(published):
    failed = [(work, layout) for row, work, layout in published if row["outcome"] == "OOM"]
    assert len(failed) == 5
    for work, layout in failed:
        ours = layout.model_copy(update={"stage_layers": split_layers(work, layout.pp)})
        assert (fits(work, layout), fits(work, ours)) == (False, False)


def nanotrons_stages(model, pp):
    """It ends a stage with the layer that takes it past its share, so the first is the longest."""
    whole = model.layers + model.embedding_parameters / model.layer_parameters
    ends = [min(int(whole * stage / pp) + 1, model.layers) for stage in range(1, pp + 1)]
    return tuple(end - start for start, end in pairwise([0, *ends]))


@pytest.mark.parametrize("name", ["8.86b-8", "8.86b-32", "80b-32", "80b-64"])
def test_memory_is_near_that_of_an_engine_with_fp32_gradients(published, name):
    row, work, layout = next(case for case in published if case[0]["id"] == f"nanotron-{name}")
    layout = layout.model_copy(update={"stage_layers": nanotrons_stages(work.model, layout.pp)})
    # Its peak is that of torch's allocator, in GiB.
    runtime = memory_by_part(work, layout, 0)["runtime"]
    tensors = bytes_in_their_engine(row, work, layout) - runtime
    assert tensors / 2**30 == pytest.approx(float(row["peak_memory"]), rel=0.15)


def test_published_runs_fit_exactly_if_they_ran_given_how_their_engines_differ(published):
    for row, work, layout in published:
        # FP8 keeps less, which is not modelled, so those runs may take the margin too.
        share = 1 if row["precision"] == "fp8" else USABLE_SHARE
        fitting = bytes_in_their_engine(row, work, layout) <= share * work.device.memory_bytes
        assert fitting == (row["outcome"] == "ran"), row["id"]
