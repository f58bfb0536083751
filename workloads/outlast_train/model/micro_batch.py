"""Rows of a step on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast_core.data.batch import Batch


def on_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    staged = tensor.pin_memory() if device.type == "cuda" else tensor
    return staged.to(device, non_blocking=True)


@dataclass(frozen=True)
class Spans:
    """Runs of tokens, end to end."""

    sizes: list[int]
    bounds: Tensor
    """The start of each, and the end of the last."""

    @classmethod
    def of(cls, sizes: Sequence[int], device: torch.device) -> Self:
        return cls(list(sizes), on_device(np.cumsum([0, *sizes], dtype=np.int32), device))


@dataclass(frozen=True)
class Documents:
    """Where documents lie in the rows laid end to end. No token attends to another's."""

    positions: Tensor
    queries: Spans
    keys: Spans
    """A document with more keys than queries goes on from a prompt that lies in another."""
    key_places: Tensor | None = None
    """If there is such a one, the token that each key comes from."""


@dataclass(frozen=True)
class Pairs:
    """DPO's pairs. A pair's log-odds is its chosen reply's log-probability less the other's."""

    of_target: Tensor
    reference: Tensor
    """Each pair's log-odds under the reference."""
    gains: Tensor
    """Written by the objective: by how much the model's log-odds exceed those."""


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor
    """Of the shape (rows, length)."""
    targets: Tensor
    weights: Tensor
    documents: Documents | None = None
    target_places: Tensor | None = None
    """The tokens that `targets` and `weights` belong to, unless every token has one."""
    pairs: Pairs | None = None
    log_likelihoods: Tensor | None = None
    """If given, the objective writes here each target's or pair's part of the loss, negated."""


def micro_batch(
    batch: Batch, rows: slice, device: torch.device, masked: bool, length_multiple: int
) -> MicroBatch:
    """Rows are padded at their end, with no weight, to a multiple of `length_multiple`."""
    padding = ((0, 0), (0, -batch.tokens.shape[1] % length_multiple))
    tokens, targets, weights = (
        on_device(np.pad(array[rows], padding), device)
        for array in (batch.tokens, batch.targets, batch.weights)
    )
    if not masked:
        return MicroBatch(tokens, targets, weights)
    segments = np.pad(batch.segments[rows], padding, mode="edge")
    starts = np.flatnonzero(np.diff(segments, prepend=segments[:, :1] - 1))
    spans = Spans.of(np.diff(starts, append=segments.size).tolist(), device)
    positions = on_device(np.pad(batch.positions[rows], padding), device)
    return MicroBatch(tokens, targets, weights, Documents(positions, spans, spans))
