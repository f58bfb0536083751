"""A worker's peak memory under a layout. docs/memory.md explains the terms."""

import math

from outlast_api.job import Recompute
from outlast_core.planning.layout import Layout
from outlast_core.planning.schedule import most_in_flight
from outlast_core.planning.workload import Workload

# The rest is left for the allocator's fragmentation, and for the error of this model.
USABLE_SHARE = 0.9
RUNTIME = "runtime"
"""The part that is not tensors: CUDA's context, NCCL's buffers, Python."""

_GPU_RUNTIME_BYTES = 2 * 2**30
_CPU_RUNTIME_BYTES = 2**28
_HEAD_CHUNK_TOKENS = 1024
_HEAD_CHUNK_BYTES = 2**28
_HEAD_GPU_FACTOR = 4


def memory_by_part(work: Workload, layout: Layout, stage: int) -> dict[str, int]:
    """What a worker of `stage` holds at its peak, in bytes. Empty parts are left out."""
    parts = _state(work, layout, stage) | _passes(work, layout, stage)
    parts[RUNTIME] = _CPU_RUNTIME_BYTES if work.device.is_cpu else _GPU_RUNTIME_BYTES
    return {name: int(size) for name, size in parts.items() if size}


def stage_bytes(work: Workload, layout: Layout, stage: int) -> int:
    return sum(memory_by_part(work, layout, stage).values())


def fullest_stage(work: Workload, layout: Layout) -> int:
    return max(_stages_that_may_peak(layout), key=lambda stage: stage_bytes(work, layout, stage))


def peak_bytes(work: Workload, layout: Layout) -> int:
    return max(stage_bytes(work, layout, stage) for stage in _stages_that_may_peak(layout))


def fits(work: Workload, layout: Layout) -> bool:
    usable = USABLE_SHARE * work.device.memory_bytes
    return all(stage_bytes(work, layout, each) <= usable for each in _stages_that_may_peak(layout))


def _stages_that_may_peak(layout: Layout) -> list[int]:
    """The last, and the first of each size: a later one holds no more micro-batches."""
    layers = layout.stage_layers
    return sorted({len(layers) - 1, *map(layers.index, set(layers))})


def fullest_count(work: Workload, layout: Layout) -> int:
    """The fewest micro-batches in a step that make a stage hold as many as any step does."""
    pp, size = layout.pp, layout.micro_batch_size
    most = math.ceil(work.global_batch_size / layout.dp)
    if work.conversations:
        # How many rows they fill varies. Interleaved, a round is longest just before there are two.
        most = math.ceil(most / max(work.room(size) // work.most_tokens(1), 1))
        return min(most, pp if layout.interleave == 1 else 2 * pp - 1)
    counts = math.ceil(most / size), math.ceil(work.global_batch_size // layout.dp / size)
    if layout.interleave == 1:
        return min(counts[0], pp)
    return max(math.ceil(count / max(count // pp, 1)) for count in counts)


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
    factor = 1 if work.device.is_cpu else _HEAD_GPU_FACTOR
    vocabulary, most = work.model.vocab_size / tp, factor * _HEAD_CHUNK_BYTES / work.value_bytes
    chunk = min(min(tokens, factor * _HEAD_CHUNK_TOKENS) * vocabulary, most)
    total = chunk * (work.value_bytes + 4 * work.device.is_cpu)
    if work.has_pairs:
        # A pair's gradient is known only after both replies, so earlier chunks' logits are kept.
        total += min(tokens * vocabulary - chunk, most) * work.value_bytes
    if work.conversations:
        # The targets' states are gathered in a copy, which has a gradient too.
        total += 2 * tokens * work.model.hidden_size * work.value_bytes
    return total


def _keys_and_values(work: Workload) -> int:
    model = work.model
    return 2 * model.head_size * (model.heads if work.repeats_keys_and_values else model.kv_heads)


def _state(work: Workload, layout: Layout, stage: int) -> dict[str, float]:
    model, tp, dp, size = work.model, layout.tp, layout.dp, work.value_bytes
    held = work.stage_parameters(layout.stage_layers, stage) / tp
    embedding = model.embedding_parameters / tp if stage == 0 else 0
    at_an_end = stage in (0, layout.pp - 1)
    unit = max(model.layer_parameters, at_an_end * model.embedding_parameters) / tp
    zero = layout.zero if dp > 1 else 1
    # The embedding computes in fp32.
    weights = size * held + (4 - size) * embedding
    return {
        "weights": weights if zero < 3 else min(weights, 2 * size * unit),
        "gradients": 4 * held if zero == 1 else 4 * held / dp + 4 * unit,
        "optimizer": 12 * held / dp,
        # Two snapshots share the memory that a CPU trains in.
        "snapshots": 24 * held / dp * work.device.is_cpu,
        # One module at a time has a fresh gradient, and a copy of it for the reduce-scatter.
        "buffers": (size + 4) * unit,
    }


def _passes(work: Workload, layout: Layout, stage: int) -> dict[str, float]:
    tokens = work.most_tokens(layout.micro_batch_size)

    def layer(recompute: Recompute) -> float:
        each = kept_bytes(work, layout.tp, recompute)
        if not work.has_pairs or recompute == "full":
            return tokens * each
        # The longest pair with nothing in common, or a row of pairs that are nearly all prompt.
        prompts = work.room(layout.micro_batch_size) * (each + shared_prompt_bytes(work, layout.tp))
        return max(tokens * each, prompts)

    kept = _layers_in_flight(work, layout, stage) * layer(layout.recompute)
    return {
        # And the layer that is in its backward pass: its gradients, or what it has recomputed.
        "activations": kept + layer("none"),
        "logits": head_bytes(work, layout.tp, tokens) if stage == layout.pp - 1 else 0,
    }


def _layers_in_flight(work: Workload, layout: Layout, stage: int) -> float:
    """How many times over a stage keeps one layer's activations of one micro-batch."""
    count, layers = fullest_count(work, layout), layout.stage_layers[stage]
    return most_in_flight(layout, stage, count) * layers / layout.interleave
