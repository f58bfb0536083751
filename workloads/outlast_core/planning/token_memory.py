"""What the tokens of one micro-batch take in a layer and in the loss."""

import math

from outlast_api.job import Recompute
from outlast_core.planning.workload import Workload

_HEAD_CHUNK_TOKENS = 1024
_HEAD_CHUNK_BYTES = 2**28
_HEAD_GPU_FACTOR = 4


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
    chunk, most = head_tokens(work, tp)
    vocabulary, chunk = work.model.vocab_size / tp, tokens / math.ceil(tokens / chunk)
    total = chunk * vocabulary * (work.value_bytes + 4 * work.device.is_cpu)
    if work.has_pairs:
        # A pair's gradient is known only after both replies, so earlier chunks' logits are kept.
        total += min(tokens - chunk, most // chunk * chunk) * vocabulary * work.value_bytes
    if work.conversations:
        # The targets' states are gathered in a copy, which has a gradient too.
        total += 2 * tokens * work.model.hidden_size * work.value_bytes
    return total


def head_tokens(work: Workload, tp: int) -> tuple[float, float]:
    """The most in a chunk, and the most whose logits may be kept."""
    factor = 1 if work.device.is_cpu else _HEAD_GPU_FACTOR
    fitting = factor * _HEAD_CHUNK_BYTES * tp / (work.model.vocab_size * work.value_bytes)
    return min(factor * _HEAD_CHUNK_TOKENS, fitting), fitting


def _keys_and_values(work: Workload) -> int:
    model = work.model
    return 2 * model.head_size * (model.heads if work.repeats_keys_and_values else model.kv_heads)
