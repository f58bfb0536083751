import csv
import math
import re
from itertools import combinations, pairwise
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from outlast_api.architecture import Architecture
from outlast_api.errors import InputError
from outlast_api.jobfile import load_job
from outlast_core.planning.candidates import Candidates, split_layers
from outlast_core.planning.devices import GPU_NAMES, cpu_device, detected_gpu, known_gpu
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import fits, peak_bytes
from outlast_core.planning.planner import NothingFitsError, plan_layout
from outlast_core.planning.step_time import step_seconds
from outlast_core.planning.workload import Workload
from tests.api.jobs import spec_with

GIB = 2**30
H100, CPU = known_gpu("h100-80gb"), cpu_device(4 * GIB)


def example(size, *overrides):
    return load_job(Path(__file__).parents[3] / f"examples/pretrain-{size}.yaml", overrides).spec


def plan(spec, nodes, device, batch_size=None):
    batch_size = batch_size or spec.training.global_batch_size
    return plan_layout(spec, spec.model.architecture(256), batch_size, nodes, device)


@pytest.mark.parametrize("size", ["7b", "67b"])
def test_the_examples_get_a_good_layout_on_every_node_count(size):
    spec = example(size)
    full = plan(spec, spec.nodes.count, H100)
    for nodes in range(spec.nodes.min, spec.nodes.count + 1):
        chosen = plan(spec, nodes, H100)
        assert chosen.memory_bytes < 72 * GIB
        assert chosen.layout.pp <= 20
        assert nodes - 1 <= chosen.nodes <= nodes
        assert chosen.step_seconds * nodes <= full.step_seconds * spec.nodes.count / 0.9
        # What others publish for models of this size on H100s.
        assert 0.42 < chosen.mfu < 0.55


@given(nodes=st.integers(1, 8), workers=st.integers(1, 4), spare_rows=st.integers(0, 200))
def test_cpus_all_work_as_replicas_with_little_padding(nodes, workers, spare_rows):
    spec = spec_with(f"nodes.workersPerNode={workers}", "data.sequenceLength=256")
    batch_size = nodes * workers + spare_rows
    chosen = plan(spec, nodes, CPU, batch_size)
    layout, rows = chosen.layout, math.ceil(batch_size / (nodes * workers))
    assert (chosen.nodes, layout.dp, layout.recompute) == (nodes, nodes * workers, "none")
    assert min(rows, 6) <= layout.micro_batch_size <= min(rows, 16)
    assert -rows % layout.micro_batch_size <= 0.1 * rows


def test_cpus_share_the_model_when_the_batch_or_the_memory_is_too_small():
    assert str(plan(spec_with(), 3, CPU, batch_size=2).layout) == "DP 1, TP 1, PP 3"
    medium = spec_with("model.preset=medium", "data.sequenceLength=128")
    layout = plan(medium, 4, cpu_device(3 * GIB // 2), batch_size=64).layout
    assert (layout.world_size, layout.dp < 4) == (4, True)


def test_only_a_pinned_tp_spans_nodes():
    assert plan(spec_with(), 2, CPU, batch_size=1).layout.tp == 1
    pinned = plan(spec_with("nodes.count=2", "parallelism.tp=2"), 5, CPU, batch_size=8)
    assert (str(pinned.layout), pinned.nodes) == ("DP 2, TP 2, PP 1", 4)


@st.composite
def jobs(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    layers, kv_heads = draw(st.integers(1, 40)), one_of(1, 2, 3, 8)
    heads = kv_heads * one_of(1, 4)
    shape = {"layers": layers, "hiddenSize": heads * one_of(16, 256), "heads": heads}
    pins = {
        "tp": one_of(None, None, 1, math.gcd(kv_heads, 2)),
        "pp": one_of(None, None, 1, min(layers, 3)),
        "microBatchSize": one_of(None, None, 1, 5),
        "recompute": one_of(None, None, "none", "selective", "full"),
    }
    gpus = one_of(0, 1, 4, 6, 8)
    spec = spec_with(
        f"data.sequenceLength={one_of(64, 1000, 8192)}",
        model={"shape": {**shape, "kvHeads": kv_heads, "vocabSize": one_of(256, 102_400)}},
        training={"steps": 1, "globalBatchSize": draw(st.integers(1, 600))},
        nodes={"count": 8, "gpusPerNode": gpus},
        parallelism=pins,
    )
    return spec, draw(st.integers(1, 12)), known_gpu(one_of(*GPU_NAMES)) if gpus else CPU


def plan_or_error(job):
    try:
        return plan(*job)
    except NothingFitsError as error:
        return str(error)


@given(jobs())
def test_a_plan_is_valid_and_honours_its_pins(job):
    (spec, nodes, device), chosen = job, plan_or_error(job)
    assume(not isinstance(chosen, str))
    layout, pins, batch_size = chosen.layout, spec.parallelism, spec.training.global_batch_size
    assert chosen.nodes == math.ceil(layout.world_size / spec.nodes.workers) <= nodes
    assert chosen.memory_bytes < device.memory_bytes
    assert sum(layout.stage_layers) == spec.model.shape.layers
    assert min(layout.stage_layers) >= 1
    assert all(size % layout.tp == 0 for size in spec.sizes_split_by_tp().values())
    assert pins.tp or spec.nodes.workers % layout.tp == 0
    for name in "tp", "pp", "micro_batch_size", "recompute":
        assert getattr(pins, name) in (None, getattr(layout, name))
    shares = [layout.rows_of(replica, batch_size) for replica in range(layout.dp)]
    assert all(shares)
    assert [row for share in shares for row in share] == list(range(batch_size))


@given(jobs())
def test_the_node_count_in_a_refusal_is_the_fewest_that_fits(job):
    spec, _, device = job
    small = device.model_copy(update={"memory_bytes": device.memory_bytes // 8})
    outcome = plan_or_error((spec, 1, small))
    if not isinstance(outcome, str):
        assert not isinstance(plan_or_error((spec, 2, small)), str)
    elif match := re.search(r"would fit on (\d+) nodes(,|$)", outcome):
        assert plan(spec, int(match[1]), small).nodes == int(match[1])
        assert isinstance(plan_or_error((spec, int(match[1]) - 1, small)), str)
    else:
        assert isinstance(plan_or_error((spec, 4096, small)), str)


@given(jobs())
def test_the_search_misses_no_faster_gpu_layout(job):
    (spec, nodes, device), chosen = job, plan_or_error(job)
    assume(not device.is_cpu and not isinstance(chosen, str))
    sizes = spec.data.sequence_length, spec.training.global_batch_size
    work = Workload(spec.model.architecture(), *sizes, "bf16", device, spec.nodes.workers)
    candidates = Candidates(work, spec.parallelism, math.gcd(*spec.sizes_split_by_tp().values()))
    splits = candidates.leanest(nodes * spec.nodes.workers)
    layouts = (layout for split in splits for layout in candidates.variants(split))
    assert chosen.step_seconds == min(step_seconds(work, one) for one in layouts if fits(work, one))


@given(layers=st.integers(1, 12), pp=st.integers(1, 5), vocabulary=st.integers(1, 8000))
def test_no_split_has_a_faster_slowest_stage(layers, pp, vocabulary):
    assume(pp <= layers)
    model = spec_with().model.architecture(vocabulary).model_copy(update={"layers": layers})
    work = Workload(model, 128, 1, "bf16", H100, 8)

    def slowest(split):
        return max(max(split) * work.layer_flops, split[-1] * work.layer_flops + work.head_flops)

    cuts = combinations(range(1, layers), pp - 1)
    splits = [[end - start for start, end in pairwise([0, *cut, layers])] for cut in cuts]
    assert slowest(split_layers(work, pp)) == min(map(slowest, splits))


def test_a_mask_between_documents_costs_memory_where_each_is_attended_apart():
    def cost(device):
        # With as many key heads as query heads, which a masked kernel would otherwise repeat.
        masks = (
            spec_with("model.preset=small", f"data.maskBetweenDocuments={on}")
            for on in (False, True)
        )
        without, masked = (plan(spec, 1, device, batch_size=1).memory_bytes for spec in masks)
        return masked - without

    # A bf16 copy of attention's output in 8 layers, and in the one that is in its backward pass.
    assert (cost(CPU), cost(H100)) == (9 * 4096 * 512 * 2, 0)


def test_a_refusal_says_what_would_fit():
    with pytest.raises(NothingFitsError, match=r"on 1 node .* GiB .* would fit on 3 nodes$"):
        plan(example("67b"), 1, H100)
    with pytest.raises(NothingFitsError, match=r"on 64 nodes without the pins in spec.parallelism"):
        plan(example("67b", "spec.parallelism={tp: 1, pp: 1}"), 64, H100)
    with pytest.raises(NothingFitsError, match=r"needs 4 or more workers.* would fit on 4 nodes"):
        plan(spec_with("nodes.count=4", "parallelism={tp: 2, pp: 2}"), 3, CPU, batch_size=8)
    with pytest.raises(NothingFitsError, match=r"more nodes would not help.*gpusPerNode"):
        plan(example("67b", "spec.nodes.gpusPerNode=0"), 64, CPU)


@pytest.mark.parametrize(
    ("product", "like"),
    [
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A800-SXM4-80GB", "a100-80gb"),
        ("NVIDIA GH200 480GB", "h200"),
        ("NVIDIA B200", "b200"),
    ],
)
def test_a_detected_gpu_has_its_familys_speed_and_its_own_memory(product, like):
    expected = known_gpu(like).model_copy(update={"name": product, "memory_bytes": 7 * GIB})
    assert detected_gpu(product, 7 * GIB) == expected


def test_other_gpus_are_taken_to_have_slow_links():
    for product in "NVIDIA RTX A1000", "NVIDIA L40S", "NVIDIA H100 PCIe":
        assert detected_gpu(product, GIB).link_bandwidth < H100.link_bandwidth / 10
    with pytest.raises(InputError, match="a100-40gb, a100-80gb, h100-80gb, h200, b200"):
        known_gpu("v100")


@pytest.fixture
def published(shared):
    with (shared / "layouts.csv").open(encoding="utf-8") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}

    def look_up(name):
        row = rows[name]
        size = {key: int(value) for key, value in row.items() if value.isdigit()}
        model = Architecture(
            hidden_size=size["hidden"],
            ffn_size=size["ffn"],
            vocab_size=size["vocab"],
            **{key: size[key] for key in ("layers", "heads", "kv_heads")},
        )
        device = known_gpu(f"{row['gpu_type']}-80gb")
        work = Workload(model, size["seq_len"], size["global_batch"], "bf16", device, 8)
        layout = Layout(
            dp=size["dp"],
            tp=size["tp"],
            stage_layers=split_layers(work, size["pp"]),
            micro_batch_size=size["micro_batch"],
            recompute=row["recompute"] or "none",
        )
        return row, work, layout

    return look_up


@pytest.mark.parametrize("name", ["8.86b-8", "8.86b-32", "80b-32", "80b-64"])
def test_memory_is_near_that_of_an_engine_with_fp32_gradients(published, name):
    row, work, layout = published(f"nanotron-{name}")
    # nanotron also keeps the gate's activation, which Outlast computes again.
    tokens = layout.pp * layout.micro_batch_size * work.sequence_length
    activation = 2 * tokens * layout.stage_layers[0] * work.model.ffn_size / layout.tp
    expected = pytest.approx(float(row["peak_memory"]), rel=0.15)
    assert (peak_bytes(work, layout) + activation) / GIB == expected


@pytest.mark.parametrize(
    "name",
    [
        "13b-64-mb2tp1pp1",
        "13b-64-mb1tp1pp1-normk",
        "65b-64-mb1tp2pp4-nosp",
        "65b-64-mb1tp2pp2-sp",
        "65b-64-mb2tp2pp4-sp",
    ],
)
def test_what_ran_out_of_memory_does_not_fit(published, name):
    row, work, layout = published(f"layouts-{name}")
    assert (row["outcome"], fits(work, layout)) == ("OOM", False)


@pytest.mark.parametrize(
    "name",
    [
        "13b-64-mb1tp1pp1",
        "13b-64-mb2tp2pp1",
        "13b-64-mb1tp1pp2",
        "13b-64-mb4tp1pp1-full",
        "65b-64-mb1tp2pp4-sp",
        "65b-64-mb1tp4pp4-sp",
        "65b-64-mb1tp8pp2-sp",
    ],
)
def test_step_time_is_near_the_published_one(published, name):
    row, work, layout = published(f"layouts-{name}")
    assert step_seconds(work, layout) == pytest.approx(float(row["step_s"]), rel=0.15)
