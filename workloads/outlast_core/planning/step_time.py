"""The time of a step under a layout. docs/layouts.md explains the terms."""

import math

from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import kept_bytes
from outlast_core.planning.workload import Workload, heaviest_stages

# The share of a link's bandwidth that a large collective reaches.
_LINK_SHARE = 0.7
# A product with this many rows or columns runs at half the speed of a large one.
_HALF_SPEED_SIZE = 128
# How often norms, RoPE, SwiGLU and residuals move a layer's activations through memory.
_MEMORY_PASSES = 8
_LAYER_LAUNCH_SECONDS = 2e-4
_MESSAGE_SECONDS = 3e-5
# A pipeline's stages wait on each other, so the delays of each one slow them all.
_DELAY_PER_STAGE = 0.005
# AdamW reads a gradient, and reads and writes a master weight and two moments.
_OPTIMIZER_BYTES = 28


def micro_batches(work: Workload, layout: Layout) -> int:
    """Those of the busiest replica, for which the others wait."""
    return math.ceil(work.rows(layout.dp) / layout.micro_batch_size)


def step_seconds(work: Workload, layout: Layout) -> float:
    tokens, stages = layout.micro_batch_size * work.sequence_length, layout.stage_layers
    flops = _product_flops(work, layout, tokens)
    layer = _layer_seconds(work, layout, tokens, flops)
    head = tokens * work.head_flops / layout.tp / flops
    handover = _handover_seconds(work, layout, tokens)
    slowest = max(max(stages) * layer, stages[-1] * layer + head) + handover
    # One micro-batch crosses every stage, and the others follow at the slowest one's pace.
    crossing = work.model.layers * layer + head + layout.pp * handover
    passes = crossing + (micro_batches(work, layout) - 1) * slowest
    return passes * (1 + _DELAY_PER_STAGE * (layout.pp - 1)) + _update_seconds(work, layout)


def least_seconds(work: Workload, layout: Layout) -> float:
    """A bound that no micro-batch size or kind of recompute takes this layout below."""
    stages, layer = layout.stage_layers, work.layer_flops
    slowest = max(max(stages) * layer, stages[-1] * layer + work.head_flops)
    crossing = work.model.layers * layer + work.head_flops
    rows = work.rows(layout.dp)
    flops = _product_flops(work, layout, math.inf)
    moving = _MEMORY_PASSES * kept_bytes(work, 1, "none") / work.device.memory_bandwidth
    per_token = (crossing + (rows - 1) * slowest) / flops + rows * min(stages) * moving
    return work.sequence_length * per_token / layout.tp + _update_seconds(work, layout)


def _product_flops(work: Workload, layout: Layout, tokens: float) -> float:
    columns = work.model.hidden_size / layout.tp
    slowdown = (1 + _HALF_SPEED_SIZE / tokens) * (1 + _HALF_SPEED_SIZE / columns)
    return work.peak_flops * work.device.sustained_share / slowdown


def _layer_seconds(work: Workload, layout: Layout, tokens: int, flops: float) -> float:
    tp = layout.tp
    products = tokens * work.layer_flops / tp / flops
    moved = _MEMORY_PASSES * tokens * kept_bytes(work, 1, "none") / tp
    cheap = moved / work.device.memory_bandwidth + _LAYER_LAUNCH_SECONDS
    collectives = 0.0
    if tp > 1:
        inside_node = work.workers_per_node % tp == 0
        link = work.device.link_bandwidth if inside_node else work.device.network_bandwidth
        sent = tokens * work.model.hidden_size * work.value_bytes * (tp - 1) / tp
        # Attention and the feed-forward block each gather and scatter, in both passes.
        collectives = 8 * _transfer_seconds(sent, link)
    seconds = products + cheap + collectives
    if layout.recompute == "selective":
        # The norms with their gathers, and SwiGLU.
        return seconds + cheap / 6 + collectives / 4
    if layout.recompute == "full":
        return seconds + (products + cheap) / 3 + collectives / 2
    return seconds


def _handover_seconds(work: Workload, layout: Layout, tokens: int) -> float:
    if layout.pp == 1:
        return 0.0
    one_node = layout.world_size <= work.workers_per_node
    link = work.device.link_bandwidth if one_node else work.device.network_bandwidth
    sent = tokens * work.model.hidden_size * work.value_bytes / layout.tp
    return 2 * _transfer_seconds(sent, link)


def _update_seconds(work: Workload, layout: Layout) -> float:
    """The reduce-scatter, the optimizer and the all-gather, none of them overlapped."""
    stages, device = layout.stage_layers, work.device
    parameters = max(work.stage_parameters(stages, s) for s in heaviest_stages(stages)) / layout.tp
    link = device.link_bandwidth
    if work.workers_per_node % (layout.dp * layout.tp):
        # The replicas that share a node pool their network adapters.
        link = min(link, device.network_bandwidth * max(1, work.workers_per_node // layout.tp))
    sent = (4 + work.value_bytes) * parameters * (layout.dp - 1) / layout.dp
    optimizer = _OPTIMIZER_BYTES * parameters / layout.dp / device.memory_bandwidth
    return _transfer_seconds(sent, link) + optimizer


def _transfer_seconds(size: float, bandwidth: float) -> float:
    return _MESSAGE_SECONDS + size / (_LINK_SHARE * bandwidth)
