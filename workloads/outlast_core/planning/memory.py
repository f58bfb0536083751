"""A worker's peak memory under a layout. docs/layouts.md explains the terms."""

from outlast_api.job import Recompute
from outlast_core.planning.layout import Layout
from outlast_core.planning.workload import Workload, heaviest_stages

# The rest is left for the allocator's fragmentation, and for the error of this model.
USABLE_SHARE = 0.9

_GPU_RUNTIME_BYTES = 2 * 2**30
_CPU_RUNTIME_BYTES = 2**28
_HEAD_CHUNK_TOKENS = 1024
_HEAD_CHUNK_BYTES = 2**28
_HEAD_GPU_FACTOR = 4


def peak_bytes(work: Workload, layout: Layout) -> int:
    runtime = _CPU_RUNTIME_BYTES if work.device.is_cpu else _GPU_RUNTIME_BYTES
    return runtime + int(
        max(
            _state_bytes(work, layout, stage) + _activation_bytes(work, layout, stage)
            for stage in heaviest_stages(layout.stage_layers)
        )
    )


def fits(work: Workload, layout: Layout) -> bool:
    return peak_bytes(work, layout) <= USABLE_SHARE * work.device.memory_bytes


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


def _state_bytes(work: Workload, layout: Layout, stage: int) -> float:
    # Whole parameters and fp32 gradients; master weights and two moments, sharded.
    per_parameter = work.value_bytes + 4 + 12 / layout.dp
    if work.device.is_cpu:
        # Two snapshots share the memory that it trains in.
        per_parameter += 2 * 12 / layout.dp
    held = per_parameter * work.stage_parameters(layout.stage_layers, stage)
    if stage == 0:
        # The embedding computes in fp32.
        held += (4 - work.value_bytes) * work.model.embedding_parameters
    # One module at a time has a fresh gradient, and a copy of it for the reduce-scatter.
    module = max(work.model.layer_parameters, work.model.embedding_parameters)
    return (held + (work.value_bytes + 4) * module) / layout.tp


def _activation_bytes(work: Workload, layout: Layout, stage: int) -> float:
    tokens = work.most_tokens(layout.micro_batch_size)

    def layer(recompute: Recompute) -> float:
        each = kept_bytes(work, layout.tp, recompute)
        if not work.has_pairs or recompute == "full":
            return tokens * each
        # The longest pair with nothing in common, or a row of pairs that are nearly all prompt.
        prompts = work.room(layout.micro_batch_size) * (each + shared_prompt_bytes(work, layout.tp))
        return max(tokens * each, prompts)

    # Under 1F1B a stage holds one micro-batch for itself and one for each later stage.
    kept = (layout.pp - stage) * layout.stage_layers[stage] * layer(layout.recompute)
    # The layer that is in its backward pass: its gradients, or what it has recomputed.
    total = kept + layer("none")
    return total + (head_bytes(work, layout.tp, tokens) if stage == layout.pp - 1 else 0)
