"""Which tokens of a micro-batch see which, and the kernel that mixes them."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from outlast_api.architecture import Architecture
from outlast_train.model.banded_attention import LONGEST_ROW, banded_attention
from outlast_train.model.kernels import cpu_multiplies_bf16, rotate
from outlast_train.model.micro_batch import Documents
from outlast_train.model.rope import rope_frequencies


class Context:
    """What all layers need to know of a micro-batch: its shape, angles and mask."""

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
        fits_bands = dtype == torch.bfloat16 and self.length <= LONGEST_ROW
        self.banded = tokens.is_cpu and fits_bands and cpu_multiplies_bf16()
        # On a CPU, torch's fused kernel is faster and more exact in fp32.
        self.score_dtype = torch.float32 if tokens.is_cpu and not self.banded else dtype
        self.bounds: Tensor | None = None
        self.mask: Tensor | None = None
        flash = _has_flash_kernel(device, dtype, size)
        # Of CUDA's fused kernels, only flash over whole rows takes grouped heads. For the others
        # torch would fall back to a kernel that keeps every score.
        self.takes_grouped_heads = tokens.is_cpu or (flash and not documents)
        if documents and flash:
            self.bounds = documents.bounds
        elif documents or self.banded:
            unseen = (places[:, None] < places)[None, None]
            if documents:
                segments = documents.segments[:, None]
                unseen = unseen | (segments[..., None] != segments[..., None, :])
            # Additive, or each layer would convert it and keep its own copy.
            self.mask = torch.where(unseen, -torch.inf, 0.0).to(self.score_dtype)

    def rotated(self, heads: Tensor) -> Tensor:
        # A CPU does not vectorise over one short head, so there each head gets its own table.
        count = heads.shape[2] if heads.is_cpu else 1
        if count not in self._tables:
            cos, sin = self._tables[1]
            self._tables[count] = cos.repeat(1, 1, count, 1), sin.repeat(1, 1, count, 1)
        return rotate(heads, *self._tables[count])


def _has_flash_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and head_size % 8 == 0
        and head_size <= 128
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def attend(query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
    """All of the shape (rows, length, heads, head size)."""
    group = query.shape[2] // key.shape[2]
    if group > 1 and not context.takes_grouped_heads:
        key, value = (heads.repeat_interleave(group, dim=2) for heads in (key, value))
    if context.bounds is not None:
        query, key, value = (heads.flatten(0, 1) for heads in (query, key, value))
        bounds, longest = context.bounds, context.length
        mixed = varlen_attn(
            query, key, value, bounds, bounds, longest, longest, window_size=(-1, 0)
        )
        return cast(Tensor, mixed).view(context.rows, context.length, *query.shape[1:])
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    if context.banded and context.mask is not None:
        return banded_attention(query, key, value, context.mask).transpose(1, 2)
    dtype = query.dtype
    query, key, value = (heads.to(context.score_dtype) for heads in (query, key, value))
    attended = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=context.mask,
        is_causal=context.mask is None,
        enable_gqa=key.shape[1] < query.shape[1],
    )
    return attended.to(dtype).transpose(1, 2)
