"""Which tokens of a micro-batch see which, and the kernel that mixes them."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from outlast_api.architecture import Architecture
from outlast_train.model.banded_attention import LONGEST_ROW, banded_attention
from outlast_train.model.kernels import cpu_multiplies_bf16, rotate
from outlast_train.model.micro_batch import Documents
from outlast_train.model.rope import rope_frequencies


class Context:
    """What all layers need to know of a micro-batch: its shape, angles and documents."""

    def __init__(
        self, model: Architecture, tokens: Tensor, documents: Documents | None, dtype: torch.dtype
    ) -> None:
        self.rows, self.length = tokens.shape
        device, size = tokens.device, model.head_size
        places = torch.arange(self.length, device=device)
        positions = documents.positions if documents else places[None]
        angles = positions[:, :, None, None] * rope_frequencies(model, device)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        self._tables = {1: (torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))}
        self.documents = documents
        self.flash = _has_flash_kernel(tokens, dtype, size)
        # Of CUDA's fused kernels, only flash over whole rows takes grouped heads. For the others
        # torch would fall back to a kernel that keeps every score.
        self.takes_grouped_heads = tokens.is_cpu or (self.flash and not documents)

    def rotated(self, heads: Tensor) -> Tensor:
        # A CPU does not vectorise over one short head, so there each head gets its own table.
        count = heads.shape[2] if heads.is_cpu else 1
        if count not in self._tables:
            cos, sin = self._tables[1]
            self._tables[count] = cos.repeat(1, 1, count, 1), sin.repeat(1, 1, count, 1)
        return rotate(heads, *self._tables[count])


def _has_flash_kernel(tokens: Tensor, dtype: torch.dtype, head_size: int) -> bool:
    return (
        tokens.is_cuda
        and dtype == torch.bfloat16
        and head_size % 8 == 0
        and head_size <= 128
        # A dry run has no GPU to ask, and every one that the planner knows is new enough.
        and (tokens.is_meta or torch.cuda.get_device_capability(tokens.device) >= (8, 0))
    )


def attend(query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
    """All of the shape (rows, length, heads, head size)."""
    group, documents = query.shape[2] // key.shape[2], context.documents
    if documents and documents.key_places is not None:
        places = documents.key_places
        key, value = (heads.flatten(0, 1).index_select(0, places)[None] for heads in (key, value))
    if group > 1 and not context.takes_grouped_heads:
        key, value = (heads.repeat_interleave(group, dim=2) for heads in (key, value))
    if not documents:
        return _attend_in_rows(query, key, value)
    kernel = _flash_in_documents if context.flash else _attend_in_each_document
    mixed = kernel(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), documents)
    return mixed.view(query.shape)


def _flash_in_documents(query: Tensor, key: Tensor, value: Tensor, documents: Documents) -> Tensor:
    """The kernel aligns a document's last query with its last key."""
    queries, keys = documents.queries, documents.keys
    spans = queries.bounds, keys.bounds, max(queries.sizes), max(keys.sizes)
    # torch would choose cuDNN for some rows, which builds a plan for each new shape.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return cast(Tensor, varlen_attn(query, key, value, *spans, window_size=(-1, 0)))


def _attend_in_each_document(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents
) -> Tensor:
    keys, values = (heads[None].split(documents.keys.sizes, 1) for heads in (key, value))
    queries = query[None].split(documents.queries.sizes, 1)
    return torch.cat(list(map(_attend_in_rows, queries, keys, values, strict=True)), 1)


def _attend_in_rows(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The queries belong to the last of the keys."""
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    dtype, length = query.dtype, key.shape[2]
    if query.is_cpu and dtype == torch.bfloat16 and length <= LONGEST_ROW and cpu_multiplies_bf16():
        return banded_attention(query, key, value).transpose(1, 2)
    if query.is_cpu:
        # There, torch's fused kernel is faster and more exact in fp32.
        query, key, value = query.float(), key.float(), value.float()
    if earlier := length - query.shape[2]:
        # It aligns the first query with the first key, and a mask would grow with their product.
        query = functional.pad(query, (0, 0, earlier, 0))
    attended = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=key.shape[1] < query.shape[1]
    )
    return attended[:, :, earlier:].to(dtype).transpose(1, 2)
