"""Attention in bf16 on a CPU, where torch's fused kernel leaves the bf16 units nearly idle.

It takes a band of queries at a time against the keys up to the band's end, and keeps no scores.
"""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

LONGEST_ROW = 4096
"""A band's scores grow with the square of the length."""

_NARROWEST_BAND = 64
# The keys' gradients are summed over the bands in bf16.
_MOST_BANDS = 8


def banded_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal. Heads are (rows, heads, length, size); the queries belong to the last keys."""
    return cast(Tensor, _BandedAttention.apply(query, key, value))


def _band(heads: Tensor, span: slice, kv_heads: int) -> Tensor:
    """One matrix for each key head, with the rows of all the heads that share it."""
    return heads[:, :, span].reshape(len(heads) * kv_heads, -1, heads.shape[3]).contiguous()


def _bands(
    query: Tensor, key: Tensor, value: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """From the last band back: its span, scaled queries, keys, values and probabilities."""
    rows, heads, length, size = query.shape
    width = max(_NARROWEST_BAND, -(-length // _MOST_BANDS))
    query, earlier = query * size**-0.5, key.shape[2] - length
    unseen = query.new_full((width, width), -torch.inf).triu_(1)
    for start in reversed(range(0, length, width)):
        span = slice(start, min(start + width, length))
        queries = _band(query, span, key.shape[1])
        seen, own = slice(earlier + span.stop), span.stop - start
        keys, values = (_band(each, seen, key.shape[1]) for each in (key, value))
        scores = queries @ keys.mT
        scores.view(rows * heads, own, -1)[..., -own:].add_(unseen[:own, :own])
        yield span, queries, keys, values, torch.softmax(scores, -1, out=scores)


class _BandedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        mixed = torch.empty_like(query)
        for span, _, _, values, probabilities in _bands(query, key, value):
            mixed[:, :, span] = (probabilities @ values).view_as(mixed[:, :, span])
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = ctx.saved_tensors
        of_query, of_key, of_value = torch.empty_like(query), *map(torch.zeros_like, (key, value))
        for span, queries, keys, values, probabilities in _bands(query, key, value):
            of_mixed = _band(gradient, span, key.shape[1])
            of_scores = torch._softmax_backward_data(
                of_mixed @ values.mT, probabilities, -1, probabilities.dtype
            )
            of_query[:, :, span] = (of_scores @ keys).view_as(of_query[:, :, span])
            seen = (*key.shape[:2], *keys.shape[1:])
            of_key[:, :, : seen[2]].add_((of_scores.mT @ queries).view(seen))
            of_value[:, :, : seen[2]].add_((probabilities.mT @ of_mixed).view(seen))
        return of_query.mul_(query.shape[3] ** -0.5), of_key, of_value
