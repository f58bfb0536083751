"""A worker's peak memory under a layout. docs/memory.md explains the terms."""

import math
from typing import NamedTuple

from outlast_api.job import Recompute
from outlast_core.planning.layout import Layout
from outlast_core.planning.schedule import most_in_flight
from outlast_core.planning.workload import Workload

# The rest is left for the allocator's fragmentation, and for the error of this model.
USABLE_SHARE = 0.9

# CUDA's context, NCCL's buffers and the kernels' workspaces.
_GPU_RUNTIME_BYTES = 2 * 2**30
_CPU_RUNTIME_BYTES = 2**28
_HEAD_CHUNK_TOKENS = 1024
_HEAD_CHUNK_BYTES = 2**28
_HEAD_GPU_FACTOR = 4


class _Moment(NamedTuple):
    """What comes and goes within a step, at one of the points where it may peak."""

    gradients: float
    activations: float
    logits: float
    buffers: float


def memory_by_part(work: Workload, layout: Layout, stage: int) -> dict[str, int]:
    """What a worker of `stage` holds at its peak, in bytes. Empty parts are left out."""
    held = _held_parameters(work, layout, stage)
    parts = {
        "weights": _weight_bytes(work, layout, stage, held),
        # Master weights and two moments.
        "optimizer": 12 * held / layout.dp,
        **max(_moments(work, layout, stage, held), key=sum)._asdict(),
        # Two snapshots share the memory that a CPU trains in.
        "snapshots": 24 * held / layout.dp * work.device.is_cpu,
        "runtime": _CPU_RUNTIME_BYTES if work.device.is_cpu else _GPU_RUNTIME_BYTES,
    }
    return {name: int(size) for name, size in parts.items() if size}


def stage_bytes(work: Workload, layout: Layout, stage: int) -> int:
    return sum(memory_by_part(work, layout, stage).values())


def tensor_bytes(work: Workload, layout: Layout, stage: int) -> int:
    """The part of a stage's peak that a dry run sees."""
    parts = memory_by_part(work, layout, stage)
    return sum(parts.values()) - parts["runtime"] - parts.get("snapshots", 0)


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


def fullest_count(work: Workload, layout: Layout) -> int:
    """How many micro-batches the replica that holds the most at once runs in a step."""
    size, samples = layout.micro_batch_size, work.global_batch_size / layout.dp
    if not work.conversations:
        fewest = math.ceil(samples) if layout.replicas_keep_step else math.floor(samples)
        counts = math.ceil(math.ceil(samples) / size), math.ceil(fewest / size)
    elif samples <= 1 or (layout.pp == 1 and _share_tokens(work, layout) <= work.room(size)):
        return 1
    else:
        # A replica with short samples gets more of them, and each may have a row to itself.
        most = math.ceil(samples) + 1
        # Interleaved, a round is longest just before there are two.
        counts = most, min(most, 2 * layout.pp - 1)
    if layout.interleave == 1:
        return counts[0]
    return max(counts, key=lambda count: most_in_flight(layout, 0, count))


def kept_bytes(work: Workload, tp: int, recompute: Recompute) -> float:
    """What one layer keeps of one token for the backward pass, on one worker."""
    model = work.model
    width, queries = model.hidden_size, model.heads * model.head_size
    keys_and_values = _keys_and_values(work)
    if recompute == "full":
        return work.value_bytes * width / tp
    # Both norms' inputs, queries, attention's output, keys and values; gate and up.
    values = (2 * width + 2 * queries + keys_and_values + 2 * model.ffn_size) / tp
    if model.has_head_norms:
        values += (queries + model.kv_heads * model.head_size) / tp
    if recompute == "none":
        # SwiGLU's output, and both norms' outputs, which TP gathers whole.
        values += model.ffn_size / tp + 2 * width
    if work.device.is_cpu and work.precision == "bf16":
        # Attention may run in fp32 there, on copies.
        values += 2 * (2 * queries + keys_and_values) / tp
    if work.mask_between_documents and not work.has_flash_kernel:
        # The documents' outputs are joined in a copy.
        values += queries / tp
    return work.value_bytes * values


def shared_prompt_bytes(work: Workload, tp: int) -> float:
    """What one layer keeps once more of a prompt's token, for the second reply of a pair."""
    if work.has_flash_kernel:
        return work.value_bytes * _keys_and_values(work) / tp
    # The other kernels also take queries, and give outputs, as long as the keys.
    values = 2 * work.model.heads * work.model.head_size + _keys_and_values(work)
    return (4 if work.device.is_cpu else work.value_bytes) * values / tp


def head_bytes(work: Workload, tp: int, tokens: int) -> float:
    """The peak of the loss, if every token is a target."""
    chunk, most = _head_tokens(work, tp)
    vocabulary, chunk = work.model.vocab_size / tp, tokens / math.ceil(tokens / chunk)
    total = chunk * vocabulary * (work.value_bytes + 4 * work.device.is_cpu)
    if work.has_pairs:
        # A pair's gradient is known only after both replies, so earlier chunks' logits are kept.
        total += min(tokens - chunk, most // chunk * chunk) * vocabulary * work.value_bytes
    if work.conversations:
        # The targets' states are gathered in a copy, which has a gradient too.
        total += 2 * tokens * work.model.hidden_size * work.value_bytes
    return total


def _head_tokens(work: Workload, tp: int) -> tuple[float, float]:
    """The most in a chunk, and the most whose logits may be kept."""
    factor = 1 if work.device.is_cpu else _HEAD_GPU_FACTOR
    fitting = factor * _HEAD_CHUNK_BYTES * tp / (work.model.vocab_size * work.value_bytes)
    return min(factor * _HEAD_CHUNK_TOKENS, fitting), fitting


def _keys_and_values(work: Workload) -> int:
    model = work.model
    return 2 * model.head_size * (model.heads if work.repeats_keys_and_values else model.kv_heads)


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


def _moments(work: Workload, layout: Layout, stage: int, held: float) -> list[_Moment]:
    model, tp, size, dp = work.model, layout.tp, work.value_bytes, layout.dp
    first, last = stage == 0, stage == layout.pp - 1
    count, tokens = fullest_count(work, layout), micro_batch_tokens(work, layout)
    kept = _layer_bytes(work, layout, layout.recompute, tokens)
    full, late = _kept_in_flight(work, layout, stage, count, tokens, kept)
    # All of a layer's states, and the gradients of three in its FFN and of two gathered ones.
    working = _layer_bytes(work, layout, "none", tokens)
    working += size * tokens * (3 * model.ffn_size / tp + 2 * model.hidden_size)

    # The fp32 gradient of a layer, and of the embedding or the head.
    layer, end = 4 * model.layer_parameters / tp, 4 * model.embedding_parameters / tp
    # ZeRO-1 reduces in the last backward pass, which may be the only one.
    sharded = dp > 1 and (layout.zero > 1 or count == 1)
    gradients = 4 * held / dp if sharded else 4 * held
    made = gradients * _share_of_gradients_made(layout, stage, count)
    # Under ZeRO-3, the weights of the head stay through a pass, and a layer's come one ahead.
    gathered = size / 4 if layout.zero == 3 and dp > 1 else 0
    waiting = gathered * (last * end + 2 * layer) + last * end * (sharded or not made)

    if sharded:
        ends = (first or last) * (end + max(end, layer)) + first * last * end
        moments = [
            # Amid a layer's backward pass and at its end, while the one before is reduced.
            _Moment(made, full - kept + working, 0, waiting + layer * 5 / 4),
            _Moment(made, full - kept, 0, waiting + 2 * layer),
            # The embedding's gradient and the head's are reduced last, each from a copy.
            _Moment(
                gradients, late, 0, ends + first * (last * gathered * end + bool(gathered) * layer)
            ),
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
        chunk = _head_tokens(work, tp)[0]
        # In several chunks, a linear loss takes the head's gradient in the forward pass.
        fresh = sharded or not made or (tokens > chunk and not work.has_pairs)
        # The head's input and its gradient, and a chunk of that in fp32.
        states = (2 * size * tokens + 4 * min(tokens, chunk)) * model.hidden_size
        logits = head_bytes(work, tp, tokens)
        moments.append(_Moment(made, full + states, logits, (fresh + gathered) * end))
    return moments


def _share_of_gradients_made(layout: Layout, stage: int, count: int) -> float:
    """When the stage last holds the most activations. In a short step, that is early."""
    if layout.interleave == 1:
        return count > layout.pp - stage
    return 1 if count >= 2 * layout.pp else 1 / layout.interleave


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
