import math
import re
from itertools import chain, combinations, pairwise, product
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from outlast_api.errors import InputError
from outlast_api.jobfile import load_job
from outlast_core.planning.candidates import candidates_of, split_layers
from outlast_core.planning.correction import Correction
from outlast_core.planning.devices import GPU_NAMES, cpu_device, detected_gpu, known_gpu
from outlast_core.planning.memory import fits
from outlast_core.planning.planner import NothingFitsError, best_plans, plan_layout
from outlast_core.planning.reasons import why_chosen
from outlast_core.planning.search import idle_factor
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


def test_cpus_shard_more_than_the_optimizers_state_only_if_nothing_else_fits():
    pins = "parallelism={pp: 1, recompute: full}"
    spec = spec_with("model.preset=medium", "data.sequenceLength=128", pins)
    roomy = plan(spec, 16, cpu_device(64 * GIB), batch_size=16)
    assert (roomy.layout.zero, roomy.layout.interleave) == (1, 1)
    assert plan(spec, 16, cpu_device(roomy.memory_bytes), batch_size=16).layout.zero > 1


def test_gpus_interleave_a_short_pipeline_and_shard_what_would_not_fit():
    assert plan(example("67b"), 64, H100, batch_size=256).layout.interleave > 1
    assert plan(example("67b", "spec.parallelism={tp: 1, pp: 1}"), 64, H100).layout.zero == 3


def test_zero_1_fits_in_one_micro_batch_where_it_would_not_in_two():
    pins = "spec.parallelism={tp: 1, pp: 1, zero: 1}", "spec.data.sequenceLength=512"
    chosen = plan(example("7b", *pins), 8, known_gpu("a100-40gb"), batch_size=128)
    assert chosen.layout.micro_batch_size == 2


def test_a_pinned_interleave_gets_stages_that_are_long_enough_or_an_error():
    spec = example("7b", "spec.parallelism={pp: 10, interleave: 3}")
    assert plan(spec, 5, H100).layout.stage_layers == (3,) * 10
    with pytest.raises(InputError, match=r"spec.parallelism.interleave: 4 chunks .* 30 layers"):
        plan(example("7b", "spec.parallelism={pp: 10, interleave: 4}"), 5, H100)


def test_a_choice_is_not_called_the_fastest_beside_a_faster_one_that_idles_nodes():
    def reason(batch_size):
        spec = example("7b")
        candidates = candidates_of(spec, plan(spec, 8, H100, batch_size).work)
        chosen, *others = (each.layout for each in best_plans(candidates, 8, most=4))
        return why_chosen(candidates, chosen, others)[0]

    assert (reason(1), reason(2304)) == ("fastest that leaves at most one node idle", "fastest")


def test_only_a_pinned_tp_spans_nodes():
    assert plan(spec_with(), 2, CPU, batch_size=1).layout.tp == 1
    pinned = plan(spec_with("nodes.count=2", "parallelism.tp=2"), 5, CPU, batch_size=8)
    assert (str(pinned.layout), pinned.nodes) == ("DP 2, TP 2, PP 1", 4)


@st.composite
def jobs(draw, most_layers=40):
    def one_of(*values):
        return draw(st.sampled_from(values))

    layers, kv_heads = draw(st.integers(1, most_layers)), one_of(1, 2, 3, 8)
    heads = kv_heads * one_of(1, 4)
    shape = {"layers": layers, "hiddenSize": heads * one_of(16, 256), "heads": heads}
    pins = {
        "tp": one_of(None, None, 1, math.gcd(kv_heads, 2)),
        "pp": one_of(None, None, 1, min(layers, 3)),
        "zero": one_of(None, None, 1, 2, 3),
        "interleave": one_of(None, None, 1, 2 if layers >= 6 else 1),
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
    gpu = Correction(network=one_of(1, 1, 0.1, 0.001)).applied_to(known_gpu(one_of(*GPU_NAMES)))
    return spec, draw(st.integers(1, 12)), gpu if gpus else CPU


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
    assert layout.zero == 1 if layout.dp == 1 else pins.zero in (None, layout.zero)
    assert (
        layout.interleave == 1 if layout.pp == 1 else pins.interleave in (None, layout.interleave)
    )
    assert layout.interleave <= min(layout.stage_layers)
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


def check_against_every_layout(job):
    (spec, nodes, device), chosen = job, plan_or_error(job)
    assume(not device.is_cpu and not isinstance(chosen, str))
    work, pins = chosen.work, spec.parallelism
    candidates = candidates_of(spec, work)

    def every_layout(split):
        chunks = range(1, min(8, *split.stage_layers) + 1)
        choices = {
            "micro_batch_size": [each.micro_batch_size for each in candidates.fastest(split)],
            "recompute": [pins.recompute] if pins.recompute else ["none", "selective", "full"],
            "zero": [1] if split.dp == 1 else [pins.zero] if pins.zero else [1, 2, 3],
            "interleave": [1]
            if split.pp == 1
            else [pins.interleave]
            if pins.interleave
            else chunks,
        }
        for values in product(*choices.values()):
            yield split.model_copy(update=dict(zip(choices, values, strict=True)))

    def cost(layout):
        return step_seconds(work, layout) * idle_factor(work, layout, nodes)

    layouts = chain.from_iterable(map(every_layout, candidates.splits(nodes * spec.nodes.workers)))
    best = next(layout for layout in sorted(layouts, key=cost) if fits(work, layout))
    assert cost(chosen.layout) == pytest.approx(cost(best), rel=1e-9)


@given(jobs(most_layers=8))
@settings(max_examples=40)
def test_the_search_misses_no_faster_gpu_layout(job):
    check_against_every_layout(job)


@pytest.mark.long
@given(jobs())
def test_the_search_misses_no_faster_gpu_layout_of_a_deep_model(job):
    check_against_every_layout(job)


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

    # A bf16 copy of attention's output in each of 8 layers.
    assert (cost(CPU), cost(H100)) == (8 * 4096 * 512 * 2, 0)


def test_a_refusal_says_what_would_fit():
    with pytest.raises(
        NothingFitsError, match=r"on 1 node .* GiB .* on 2 nodes, or on 1 node of b200$"
    ):
        plan(example("67b"), 1, H100)
    with pytest.raises(
        NothingFitsError, match=r"64 nodes without spec.parallelism.tp or .*\.zero$"
    ):
        plan(example("67b", "spec.parallelism={tp: 1, pp: 1, zero: 1}"), 64, H100)
    pins = "spec.parallelism={tp: 1, pp: 1, zero: 1, microBatchSize: 4096}"
    with pytest.raises(NothingFitsError, match=r"on 64 nodes without the pins in spec.parallelism"):
        plan(example("67b", pins), 64, H100)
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
    for name in "NVIDIA RTX A1000", "NVIDIA L40S", "NVIDIA H100 PCIe":
        assert detected_gpu(name, GIB).link_bandwidth < H100.link_bandwidth / 10
    with pytest.raises(InputError, match="a100-40gb, a100-80gb, h100-80gb, h200, b200"):
        known_gpu("v100")
