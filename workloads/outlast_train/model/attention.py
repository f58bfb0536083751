"""Causal grouped-query attention with rotary positions."""

import torch
from torch import Tensor, nn

from outlast_api.architecture import Architecture
from outlast_train.model.context import Context, attend
from outlast_train.model.kernels import project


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
            heads.view(context.rows, context.length, -1, self.head_size)
            for heads in project(hidden, self.query, self.key, self.value)
        )
        mixed = attend(context.rotated(query), context.rotated(key), value, context)
        return project(mixed.reshape(len(hidden), -1), self.output)[0]
