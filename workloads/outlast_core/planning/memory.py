"""A worker's peak memory under a layout. docs/memory.md explains the terms."""

import math
from typing import NamedTuple

from outlast_api.job import Recompute
from outlast_core.planning.host_memory import STATE_BYTES_PER_PARAMETER
from outlast_core.planning.layout import Layout
from outlast_core.planning.schedule import most_in_flight
from outlast_core.planning.token_memory import (
    head_bytes,
    head_tokens,
    kept_bytes,
    shared_prompt_bytes,
)
from outlast_core.planning.workload import MICRO_BATCHES_FOR_A_STAGE, Workload

# The rest is left for the allocator's fragmentation, and for the error of this model.
USABLE_SHARE = 0.9

# CUDA's context, NCCL's buffers and the kernels' workspaces.
_GPU_RUNTIME_BYTES = 2 * 2**30
_CPU_RUNTIME_BYTES = 2**28


class _Moment(NamedTuple):
    """What comes and goes within a step, at one of the points where it may peak."""

    gradients: float
    activations: float
    logits: float
    buffers: float


def memory_by_part(work: Workload, layout: Layout, stage: int) -> dict[str, int]:
    """What a worker of `stage` holds at its peak, in bytes. Empty parts are left out."""
    held = _held_parameters(work, layout, stage)
    moments = (_fullest_moment(work, layout, stage, held, each) for each in _counts(work, layout))
    state = STATE_BYTES_PER_PARAMETER * held / layout.dp
    parts = {
        "weights": _weight_bytes(work, layout, stage, held),
        "optimizer": state,
        **max(moments, key=sum)._asdict(),
        # Two snapshots share the memory that a CPU trains in.
        "snapshots": 2 * state * work.device.is_cpu,
        "runtime": _CPU_RUNTIME_BYTES if work.device.is_cpu else _GPU_RUNTIME_BYTES,
    }
    return {name: int(size) for name, size in parts.items() if size}


def stage_bytes(work: Workload, layout: Layout, stage: int) -> int:
    return sum(memory_by_part(work, layout, stage).values())


def tensor_bytes(work: Workload, layout: Layout, stage: int) -> int:
    """The part of a stage's peak that a dry run sees."""
    parts = memory_by_part(work, layout, stage)
    return sum(parts.values()) - allowance_bytes(parts)


def allowance_bytes(parts: dict[str, int]) -> int:
    """Those of a stage's parts that a dry run cannot see."""
    return parts["runtime"] + parts.get("snapshots", 0)


def fullest_stage(work: Workload, layout: Layout) -> int:
    return max(stages_that_may_peak(layout), key=lambda stage: stage_bytes(work, layout, stage))


def peak_bytes(work: Workload, layout: Layout) -> int:
    return max(stage_bytes(work, layout, stage) for stage in stages_that_may_peak(layout))


def fits(work: Workload, layout: Layout) -> bool:
    usable = USABLE_SHARE * work.device.memory_bytes
    return all(stage_bytes(work, layout, each) <= usable for each in stages_that_may_peak(layout))


def stages_that_may_peak(layout: Layout) -> list[int]:
    """The last, and the first of each size: a later one holds no more micro-batches."""
    layers = layout.stage_layers
    return sorted({len(layers) - 1, *map(layers.index, set(layers))})


def micro_batch_tokens(work: Workload, layout: Layout) -> int:
    """The most in one micro-batch, which holds no more than a replica's share of the batch."""
    return min(work.most_tokens(layout.micro_batch_size), _share_tokens(work, layout))


def _share_tokens(work: Workload, layout: Layout) -> int:
    samples = math.ceil(work.global_batch_size / layout.dp)
    return samples * max(work.conversations, 1) * work.sequence_length


def fullest_count(work: Workload, layout: Layout, stage: int) -> int:
    """The number of micro-batches in the step that fills `stage` most."""
    held = _held_parameters(work, layout, stage)
    return max(
        _counts(work, layout),
        key=lambda count: sum(_fullest_moment(work, layout, stage, held, count)),
    )


def _counts(work: Workload, layout: Layout) -> set[int]:
    """How many micro-batches a replica may run in a step, as far as that changes its peak."""
    pp, size, samples = layout.pp, layout.micro_batch_size, work.global_batch_size / layout.dp
    if not work.conversations:
        alike = layout.interleave == 1 or layout.replicas_keep_step or samples < 1
        shares = math.ceil(samples), math.ceil(samples) if alike else math.floor(samples)
        return {math.ceil(share / size) for share in shares}
    room = work.room(size) // layout.tp * layout.tp
    if samples <= 1 or (pp == 1 and _share_tokens(work, layout) <= room):
        return {1}
    # A replica with short samples gets more of them, and each may have a row to itself.
    most = math.ceil(samples) + 1
    if layout.interleave == 1:
        return {most}
    # Interleaved, rounds are longest just before there is one more of them.
    rounds = max(min(MICRO_BATCHES_FOR_A_STAGE * (pp - 1), math.floor(samples)) // pp, 1)
    return {min(most, (each + 1) * pp - 1) for each in (rounds, max(rounds, 2))}


def _held_parameters(work: Workload, layout: Layout, stage: int) -> float:
    """A worker's, before ZeRO shards them."""
    held, dp = work.stage_parameters(layout.stage_layers, stage) / layout.tp, layout.dp
    if dp == 1:
        return held
    # Each matrix's rows are padded to a multiple of the replicas.
    model, tp = work.model, layout.tp
    width, ffn, queries = (
        model.hidden_size,
        model.ffn_size // tp,
        model.heads * model.head_size // tp,
    )
    keys = model.kv_heads * model.head_size // tp
    rows = -queries % dp + 2 * (-keys % dp) + 2 * (-ffn % dp)
    return held + layout.stage_layers[stage] * (rows * width + -width % dp * (queries + ffn))


def _weight_bytes(work: Workload, layout: Layout, stage: int, held: float) -> float:
    """The copies that the passes compute with. Those of ZeRO-3 come and go, as buffers."""
    size, embedding = work.value_bytes, (stage == 0) * work.model.embedding_parameters / layout.tp
    if layout.dp == 1:
        # What computes in fp32, as the embedding always does, is its own master.
        return size * (held - embedding) if size < 4 else 0
    return size * (held - embedding) + 4 * embedding if layout.zero < 3 else 0


def _fullest_moment(work: Workload, layout: Layout, stage: int, held: float, count: int) -> _Moment:
    """Of a step of `count` micro-batches."""
    model, tp, size, dp = work.model, layout.tp, work.value_bytes, layout.dp
    first, last = stage == 0, stage == layout.pp - 1
    tokens = micro_batch_tokens(work, layout)
    kept = _layer_bytes(work, layout, layout.recompute, tokens)
    full, late = _kept_in_flight(work, layout, stage, count, tokens, kept)
    # All of a layer's states, and the gradients of three in its FFN and of two gathered ones.
    working = _layer_bytes(work, layout, "none", tokens)
    working += size * tokens * (3 * model.ffn_size / tp + 2 * model.hidden_size)

    # The fp32 gradient of a layer, and of the embedding or the head.
    layer, end = 4 * model.layer_parameters / tp, 4 * model.embedding_parameters / tp
    sharded = _is_always_sharded(layout, count)
    made, gradients = _gradient_bytes(work, layout, stage, held, count)
    if sharded:
        made, gradients = made / dp, gradients / dp
    # Under ZeRO-3, the weights of the head stay through a pass, and a layer's come one ahead.
    gathered = size / 4 if layout.zero == 3 and dp > 1 else 0
    waiting = gathered * (last * end + 2 * layer) + last * end * (sharded or not made)

    if sharded:
        # The embedding's gradient and the head's are reduced last, each from a copy.
        ends = (first or last) * (end + max(end, layer)) + first * last * (1 + gathered) * end
        moments = [
            # Amid a layer's backward pass, while the one before is reduced; and at its end.
            _Moment(made, full - kept + working, 0, waiting + layer / 4 + max(layer - kept, 0)),
            _Moment(made, full - kept, 0, waiting + (2 - gathered) * layer),
            # Amid the first layer's, which has nothing left to fetch.
            _Moment(gradients, late + working, 0, waiting + (5 / 4 - gathered) * layer),
            _Moment(gradients, late, 0, ends + first * gathered * layer),
        ]
    else:
        moments = [
            _Moment(made, full - kept + working, 0, waiting),
            # The first copy for the reduction, on the stage that is still full by then.
            _Moment(made, full - kept, 0, last * layer * (dp > 1)),
            # The end of a backward pass: the first layer, and then the embedding's fresh gradient.
            _Moment(gradients, late + working, 0, 0),
            _Moment(gradients, late, 0, first * end * (dp > 1)),
        ]
    if last:
        chunk = head_tokens(work, tp)[0]
        # In several chunks, a linear loss takes the head's gradient in the forward pass.
        fresh = sharded or not made or (tokens > chunk and not work.has_pairs)
        # The head's input and its gradient, and a chunk of that in fp32.
        states = (2 * size * tokens + 4 * min(tokens, chunk)) * model.hidden_size
        logits = head_bytes(work, tp, tokens)
        moments.append(_Moment(made, full + states, logits, (fresh + gathered) * end))
    return max(moments, key=sum)


def _gradient_bytes(
    work: Workload, layout: Layout, stage: int, held: float, count: int
) -> tuple[float, float]:
    """Those that exist while the activations are at their most, and once all chunks have run."""
    if layout.interleave == 1:
        return 4 * held * (count > layout.pp - stage), 4 * held
    if count >= 2 * layout.pp:
        return 4 * held, 4 * held
    # In a single round, each chunk is done, and reduced, before the one before it begins.
    model, sizes = work.model, layout.chunk_sizes(stage)
    first = sizes[0] * model.layer_parameters + (stage == 0) * model.embedding_parameters
    last = (
        sizes[-1] * model.layer_parameters + (stage == layout.pp - 1) * model.embedding_parameters
    )
    reduced = (
        0 if _is_always_sharded(layout, count) else (held - first / layout.tp) * (1 - 1 / layout.dp)
    )
    return 4 * last / layout.tp, 4 * (held - reduced)


def _is_always_sharded(layout: Layout, count: int) -> bool:
    """Of the gradients. ZeRO-1 reduces in the last backward pass, which may be the only one."""
    return layout.dp > 1 and (layout.zero > 1 or count == 1)


def _kept_in_flight(
    work: Workload, layout: Layout, stage: int, count: int, tokens: int, layer: float
) -> tuple[float, float]:
    """The activations at their most, and at their most between two passes once all chunks ran."""
    passes, chunks = most_in_flight(layout, stage, count), layout.interleave
    layers, longer_chunks = divmod(layout.stage_layers[stage], chunks)
    # A pass also keeps its output, and a few more are on their way to or from a neighbour.
    message = (layout.pp > 1) * work.value_bytes * tokens * work.model.hidden_size / layout.tp
    each = layers * layer + message
    if chunks == 1:
        return passes * each + 2 * message, (passes - 1) * each + 2 * message
    # The first chunks are a layer longer. A round enters them before the one before has left.
    in_round = (most_in_flight(layout, layout.pp - 1, count) - 1) // (chunks - 1)
    longer = min(passes, longer_chunks * min(2 * in_round, count))
    full = passes * each + longer * layer + 2 * message
    first_chunk = each + bool(longer_chunks) * layer
    return full, full - first_chunk if count >= 2 * layout.pp else (count - 1) * first_chunk


def _layer_bytes(work: Workload, layout: Layout, recompute: Recompute, tokens: int) -> float:
    """What one layer keeps of the heaviest micro-batch."""
    each = kept_bytes(work, layout.tp, recompute)
    if not work.has_pairs or recompute == "full":
        return tokens * each
    # The longest pair with nothing in common, or a row of pairs that are nearly all prompt.
    prompts = min(work.room(layout.micro_batch_size), tokens)
    return max(tokens * each, prompts * (each + shared_prompt_bytes(work, layout.tp)))
