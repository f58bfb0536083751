"""The time of a step under a layout. docs/layouts.md explains the terms."""

import math
from typing import NamedTuple

from outlast_api.job import MAX_INTERLEAVE, Recompute
from outlast_core.planning.layout import Layout
from outlast_core.planning.token_memory import kept_bytes
from outlast_core.planning.workload import Workload

# The share of a link's bandwidth that a large collective reaches.
_LINK_SHARE = 0.7
# A product with this many rows or columns runs at half the speed of a large one.
_HALF_SPEED_SIZE = 128
_LAYER_MATRICES = 7
# An attention kernel's speed, as a share of a matrix product's.
_ATTENTION_SHARE = 0.7
# How often norms, RoPE, SwiGLU and residuals move a layer's activations through memory.
_MEMORY_PASSES = 8
_LAYER_LAUNCH_SECONDS = 2e-4
_MESSAGE_SECONDS = 3e-5
# All wait for the slowest device, and the slowest of twice as many is this much slower.
_DELAY_PER_DOUBLING = 0.004
# A pipeline's stages wait on each other, so the delays of each one slow them all.
_DELAY_PER_STAGE = 0.005
# AdamW reads a gradient, and reads and writes a master weight and two moments.
_OPTIMIZER_BYTES = 28
_ENDLESS_TOKENS = 2**50


class StepTime(NamedTuple):
    """A step's seconds, by what they are spent on. Transfers count as far as nothing hides them."""

    compute: float
    recompute: float
    tensor: float
    """TP's collectives."""
    pipeline: float
    """Filling and draining it, unequal stages, and hand-overs."""
    batch: float
    """Waiting for the replica with the most samples."""
    replicas: float
    """ZeRO's collectives."""
    optimizer: float


class _Costs(NamedTuple):
    """The seconds of one micro-batch: in one layer, and in the head."""

    compute: float
    recompute: float
    tensor: float
    head: float

    @property
    def layer(self) -> float:
        return self.compute + self.recompute + self.tensor


def step_seconds(work: Workload, layout: Layout) -> float:
    return sum(step_time(work, layout))


def step_time(work: Workload, layout: Layout) -> StepTime:
    count, tokens = _micro_batches(work, layout)
    costs = _costs(work, layout, tokens, layout.recompute)
    handover = _handover_seconds(work, layout, tokens)
    passes = _delay(layout) * pipeline_seconds(
        layout.stage_layers, layout.interleave, count, costs.layer, costs.head, handover
    )
    # In micro-batches on a mean stage: a replica's fair share, and what the busiest has beyond it.
    fair = work.global_batch_size * work.tokens_per_sample / layout.dp / tokens / layout.pp
    beyond = count / layout.pp - fair
    layers = work.model.layers
    whole = layers * costs.layer + costs.head
    parameters = work.most_parameters(layout)
    turns = count + (layout.pp - 1) / layout.interleave
    return StepTime(
        compute=fair * (layers * costs.compute + costs.head),
        recompute=fair * layers * costs.recompute,
        tensor=fair * layers * costs.tensor,
        pipeline=max(passes - count * whole / layout.pp, 0),
        batch=max(beyond * whole, 0),
        replicas=_replica_seconds(work, layout, parameters, turns, costs),
        optimizer=_OPTIMIZER_BYTES * parameters / layout.dp / work.device.memory_bandwidth,
    )


def least_seconds_of_split(work: Workload, layout: Layout) -> float:
    """A bound for all layouts with the same replicas, TP degree and stages."""
    # No overhead of a micro-batch, and the shortest filling and draining.
    costs = _costs(work, layout, _ENDLESS_TOKENS, "none")
    passes = _least_passes(work, layout, work.samples(layout.dp), _ENDLESS_TOKENS, costs)
    passes *= work.tokens_per_sample / _ENDLESS_TOKENS
    sent = (work.value_bytes + 4) * work.most_parameters(layout)
    return passes + _exposed(work, sent * _replica_seconds_per_byte(work, layout), behind=passes)


def least_seconds_interleaved(work: Workload, layout: Layout) -> float:
    """A bound for all layouts that differ only in their interleave."""
    count, tokens = _micro_batches(work, layout)
    costs = _costs(work, layout, tokens, layout.recompute)
    replicas = _replica_seconds(work, layout, work.most_parameters(layout), count, costs)
    return _least_passes(work, layout, count, tokens, costs) + replicas


def forward_seconds(work: Workload, layout: Layout) -> float:
    """What the busiest worker computes in its layers' forward passes in a step."""
    count, tokens = _micro_batches(work, layout)
    return count * max(layout.stage_layers) * _costs(work, layout, tokens, "none").compute / 3


def pipeline_seconds(
    stages: tuple[int, ...], chunks: int, count: int, layer: float, head: float, handover: float
) -> float:
    """How long the passes of schedule.py take, given a micro-batch's seconds in each part."""
    pp, longest = len(stages), max(stages)
    # A send blocks nothing, but 1F1B has no further micro-batch to run until the answer is back.
    trips = 2 * handover * chunks * (pp - 1) / pp
    # The stages' chunks take turns, and in each turn all wait for the longest.
    last_turn = (stages[-1] // chunks - longest // chunks) * layer + head - trips / chunks
    pace = longest * layer + trips + max(last_turn, 0)
    crossing = sum(stages) * layer + head + 2 * handover * (pp * chunks - 1)
    # With fewer micro-batches than stages it never fills, and the second term is the larger.
    return max(count * pace + (crossing - pace) / chunks, crossing + (count - 1) * pace / chunks)


def _micro_batches(work: Workload, layout: Layout) -> tuple[int, float]:
    """The busiest replica's, and their mean tokens: a short last one is not padded."""
    count, _ = work.micro_batches(layout)
    return count, work.samples(layout.dp) * work.tokens_per_sample / count


def _least_passes(
    work: Workload, layout: Layout, count: int, tokens: float, costs: _Costs
) -> float:
    """Under the best interleave."""
    stages = layout.stage_layers
    seconds = costs.layer, costs.head, _handover_seconds(work, layout, tokens)
    interleaves = range(1, min(MAX_INTERLEAVE, *stages) + 1) if layout.pp > 1 else (1,)
    return _delay(layout) * min(pipeline_seconds(stages, v, count, *seconds) for v in interleaves)


def _delay(layout: Layout) -> float:
    return 1 + _DELAY_PER_STAGE * (layout.pp - 1)


def _costs(work: Workload, layout: Layout, tokens: float, recompute: Recompute) -> _Costs:
    tp, device = layout.tp, work.device
    slowest = 1 + _DELAY_PER_DOUBLING * math.log2(layout.world_size)
    per_flop = (tokens + _HALF_SPEED_SIZE) / tp * slowest
    per_flop /= work.peak_flops * device.sustained_share
    attention = work.attention_flops / 2
    # TP makes each matrix narrower.
    edges = 6 * _LAYER_MATRICES * work.model.hidden_size * _HALF_SPEED_SIZE * tp
    matrices = per_flop * (work.layer_flops - attention + edges)
    products = matrices + per_flop * attention / _ATTENTION_SHARE
    moved = _MEMORY_PASSES * tokens * kept_bytes(work, 1, "none") / tp
    cheap = moved / device.memory_bandwidth + _LAYER_LAUNCH_SECONDS
    # Attention and the feed-forward block each gather and scatter, in both passes. The last three
    # of those eight run beside the products for the weights' gradients.
    collective = _tensor_collective_seconds(work, tp, tokens)
    again, tensor = 0.0, 5 * collective + _exposed(work, 3 * collective, behind=matrices / 3)
    if recompute == "selective":
        # The norms with their gathers, and SwiGLU.
        again, tensor = cheap / 6, tensor + 2 * collective
    elif recompute == "full":
        again, tensor = (products + cheap) / 3, tensor + 4 * collective
    return _Costs(products + cheap, again, tensor, per_flop * work.head_flops)


def _tensor_collective_seconds(work: Workload, tp: int, tokens: float) -> float:
    if tp == 1:
        return 0.0
    inside_node = work.workers_per_node % tp == 0
    link = work.device.link_bandwidth if inside_node else work.device.network_bandwidth
    sent = tokens * work.model.hidden_size * work.value_bytes * (tp - 1) / tp
    return _MESSAGE_SECONDS + sent / (_LINK_SHARE * link)


def _handover_seconds(work: Workload, layout: Layout, tokens: float) -> float:
    if layout.pp == 1:
        return 0.0
    one_node = layout.world_size <= work.workers_per_node
    link = work.device.link_bandwidth if one_node else work.device.network_bandwidth
    sent = tokens * work.model.hidden_size * work.value_bytes / layout.tp
    return _MESSAGE_SECONDS + sent / (_LINK_SHARE * link)


def _replica_seconds(
    work: Workload, layout: Layout, parameters: float, turns: float, costs: _Costs
) -> float:
    """`turns`: how many micro-batches' collectives come one after another."""
    dp, device, layers = layout.dp, work.device, max(layout.stage_layers)
    if dp == 1:
        return 0.0
    per_byte = _replica_seconds_per_byte(work, layout)
    messages = layers * _MESSAGE_SECONDS * math.log2(dp)
    gather = messages + work.value_bytes * parameters * per_byte
    scatter = messages + 4 * parameters * per_byte
    forward = layers * costs.compute / 3
    backward = 2 * forward + layers * costs.recompute
    # Nothing runs beside a pass's first gather or its last scatter, which are the embedding's.
    end = device.hidden_share * 4 * work.model.embedding_parameters / layout.tp * per_byte
    # For each byte that a collective carries, FSDP's copy and the audit move about four.
    copying = 4 * parameters / device.memory_bandwidth
    gathering = end + _exposed(work, gather, forward) + work.value_bytes * copying
    if layout.zero == 3:
        both = _exposed(work, gather + scatter, backward) + (work.value_bytes + 4) * copying
        return turns * (gathering + both + end)
    scattering = end + _exposed(work, scatter, backward) + 4 * copying
    return gathering + scattering * (turns if layout.zero == 2 else 1)


def _replica_seconds_per_byte(work: Workload, layout: Layout) -> float:
    dp, link = layout.dp, work.device.link_bandwidth
    if work.workers_per_node % (dp * layout.tp):
        # The replicas that share a node pool their network adapters.
        adapters = max(1, work.workers_per_node // layout.tp)
        link = min(link, work.device.network_bandwidth * adapters)
    return (dp - 1) / dp / (_LINK_SHARE * link)


def _exposed(work: Workload, transfer: float, behind: float) -> float:
    """What a transfer adds to the computing that runs beside it."""
    return transfer - work.device.hidden_share * min(transfer, behind)
