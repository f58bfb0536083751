"""Causal grouped-query attention with rotary positions."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from outlast_api.architecture import Architecture
from outlast_train.model.kernels import linear, rotate
from outlast_train.model.micro_batch import Documents


class Context:
    """What all layers need to know of a micro-batch: its shape, angles and mask."""

    def __init__(
        self, model: Architecture, tokens: Tensor, documents: Documents | None, dtype: torch.dtype
    ) -> None:
        self.rows, self.length = tokens.shape
        device, size = tokens.device, model.head_size
        places = torch.arange(self.length, device=device)
        positions = documents.positions if documents else places[None]
        frequencies = 1 / model.rope_base ** (torch.arange(0, size, 2, device=device) / size)
        angles = positions[:, :, None, None] * frequencies
        self.cos = angles.cos().repeat(1, 1, 1, 2).to(dtype)
        self.sin = angles.sin().to(dtype)
        self.bounds: Tensor | None = None
        self.mask: Tensor | None = None
        if documents and _has_flash_kernel(device, dtype, size):
            self.bounds = documents.bounds
        elif documents:
            segments = documents.segments[:, None]
            hidden = (segments[..., None] != segments[..., None, :]) | (places[:, None] < places)
            # Additive, or each layer would convert it and keep its own copy.
            self.mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _has_flash_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and head_size % 8 == 0
        and head_size <= 128
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _attend(query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
    """All of the shape (rows, length, heads, head size)."""
    if context.bounds is not None:
        # torch 2.11's kernel for documents of varying length takes no grouped heads.
        group = query.shape[2] // key.shape[2]
        key, value = (heads.repeat_interleave(group, dim=2) for heads in (key, value))
        query, key, value = (heads.flatten(0, 1) for heads in (query, key, value))
        bounds, longest = context.bounds, context.length
        mixed = varlen_attn(
            query, key, value, bounds, bounds, longest, longest, window_size=(-1, 0)
        )
        return cast(Tensor, mixed).view(context.rows, context.length, *query.shape[1:])
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask=context.mask, is_causal=context.mask is None, enable_gqa=True
    ).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, model: Architecture) -> None:
        super().__init__()
        self.head_size = model.head_size
        width, kv_width = model.heads * model.head_size, model.kv_heads * model.head_size
        self.query = nn.Parameter(torch.empty(width, model.hidden_size))
        self.key = nn.Parameter(torch.empty(kv_width, model.hidden_size))
        self.value = nn.Parameter(torch.empty(kv_width, model.hidden_size))
        self.output = nn.Parameter(torch.empty(model.hidden_size, width))

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        query, key, value = (
            linear(hidden, weight).view(context.rows, context.length, -1, self.head_size)
            for weight in (self.query, self.key, self.value)
        )
        query, key = (rotate(heads, context.cos, context.sin) for heads in (query, key))
        return linear(_attend(query, key, value, context).reshape(len(hidden), -1), self.output)
