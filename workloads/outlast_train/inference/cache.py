"""Runs a decoder a few tokens at a time, and keeps the keys and values of the earlier ones."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from outlast_train.model.decoder import Decoder, Norm
from outlast_train.model.kernels import product, project, rotate
from outlast_train.model.rope import rope_frequencies
from outlast_train.model.vocabulary import Embedding, Head

_LEAST_GROWTH = 64


class CachedDecoder:
    """Rows are padded at their start, so that all grow at the same column."""

    def __init__(self, decoder: Decoder, padding: Tensor) -> None:
        self._decoder, self._padding, self._columns = decoder, padding, 0
        self._ends = cast(
            tuple[Embedding, Norm, Head], (decoder.embedding, decoder.norm, decoder.head)
        )
        model = decoder.architecture
        self._frequencies = rope_frequencies(model, padding.device)
        shape = (2, len(padding), model.kv_heads, 0, model.head_size)
        self._caches = [padding.new_empty(shape, dtype=decoder.dtype) for _ in decoder.layers]

    def keep(self, rows: Tensor) -> None:
        """Goes on with these rows, which may repeat."""
        self._padding = self._padding[rows]
        for index, cache in enumerate(self._caches):
            self._caches[index] = cache[:, rows]

    def advance(self, tokens: Tensor) -> Tensor:
        """Takes each row's next tokens, and gives the logits that follow the last."""
        decoder, (rows, length) = self._decoder, tokens.shape
        embedding, norm, head = self._ends
        self._columns += length
        columns = torch.arange(self._columns, device=tokens.device)
        tables, seen = self._rotations(columns[-length:]), self._seen(columns, length)
        hidden = embedding(tokens)
        for index, layer in enumerate(decoder.each_layer()):
            query, key, value = layer.attention.heads(layer.attention_norm(hidden), rows, length)
            cached = self._remember(index, torch.stack([rotate(key, *tables), value]))
            mixed = _attend(rotate(query, *tables), cached, seen)
            hidden = hidden + project(mixed, layer.attention.output)[0]
            hidden = hidden + layer.feed_forward(layer.feed_forward_norm(hidden))
        return product(norm(hidden[length - 1 :: length]), head.weight.T)

    def _rotations(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        angles = (columns - self._padding[:, None])[:, :, None, None] * self._frequencies
        cos, sin = angles.cos().to(self._decoder.dtype), angles.sin().to(self._decoder.dtype)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def _seen(self, columns: Tensor, length: int) -> Tensor:
        """The mask for `_attend`. Padding sees itself, or its softmax would not be finite."""
        model = self._decoder.architecture
        distances = columns[-length:, None] - columns
        near = (distances >= 0) & (distances < (model.sliding_window or len(columns)))
        seen = near & (columns >= self._padding[:, None, None, None]) | (distances == 0)
        return seen.repeat(1, 1, model.heads // model.kv_heads, 1)

    def _remember(self, layer: int, new: Tensor) -> Tensor:
        cache, end = self._caches[layer], self._columns
        if end > cache.shape[3]:
            room = end - cache.shape[3] + max(_LEAST_GROWTH, end // 4)
            cache = self._caches[layer] = functional.pad(cache, (0, 0, 0, room))
        cache[:, :, :, end - new.shape[2] : end] = new.transpose(2, 3)
        return cache[:, :, :, :end]


def _attend(query: Tensor, cached: Tensor, seen: Tensor) -> Tensor:
    """The heads that share a key count as more queries of one head, so no key is copied."""
    (rows, length, heads, size), (key, value) = query.shape, cached
    grouped = query.transpose(1, 2).reshape(rows, key.shape[1], -1, size)
    mixed = functional.scaled_dot_product_attention(grouped, key, value, attn_mask=seen)
    return mixed.reshape(rows, heads, length, size).transpose(1, 2).reshape(rows * length, -1)
