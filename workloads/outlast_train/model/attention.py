"""Causal grouped-query attention with rotary positions."""

import torch
from torch import Tensor, nn

from outlast_api.architecture import Architecture
from outlast_train.model.context import Context, attend
from outlast_train.model.kernels import Postponed, project, rms_norm


class Attention(nn.Module):
    def __init__(self, model: Architecture) -> None:
        super().__init__()
        self.architecture = model
        self.postponed: Postponed | None = None
        width, kv_width = model.heads * model.head_size, model.kv_heads * model.head_size
        self.query = nn.Parameter(torch.empty(width, model.hidden_size))
        self.key = nn.Parameter(torch.empty(kv_width, model.hidden_size))
        self.value = nn.Parameter(torch.empty(kv_width, model.hidden_size))
        self.output = nn.Parameter(torch.empty(model.hidden_size, width))
        if model.has_biases:
            self.query_bias = nn.Parameter(torch.empty(width))
            self.key_bias = nn.Parameter(torch.empty(kv_width))
            self.value_bias = nn.Parameter(torch.empty(kv_width))
        if model.has_head_norms:
            self.query_norm = nn.Parameter(torch.empty(model.head_size))
            self.key_norm = nn.Parameter(torch.empty(model.head_size))

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        query, key, value = self.heads(hidden, context.rows, context.length)
        mixed = attend(context.rotated(query), context.rotated(key), value, context)
        return project(mixed.reshape(len(hidden), -1), self.output, postponed=self.postponed)[0]

    def heads(self, hidden: Tensor, rows: int, length: int) -> list[Tensor]:
        """Queries, keys and values before rotation, of the shape (rows, length, heads, size)."""
        model = self.architecture
        weights = self.query, self.key, self.value
        query, key, value = project(hidden, *weights, postponed=self.postponed)
        if model.has_biases:
            query, key = query + self.query_bias, key + self.key_bias
            value = value + self.value_bias
        if model.has_head_norms:
            query = rms_norm(query.view(-1, model.head_size), self.query_norm, model.norm_epsilon)
            key = rms_norm(key.view(-1, model.head_size), self.key_norm, model.norm_epsilon)
        return [each.view(rows, length, -1, model.head_size) for each in (query, key, value)]
