"""Rows of a step on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outlast_core.data.batch import Batch


@dataclass(frozen=True)
class Documents:
    """Where documents lie in rows whose tokens must not attend across them."""

    positions: Tensor
    segments: Tensor
    bounds: Tensor
    """The start of each document in the rows laid end to end, and the end of the last."""


@dataclass(frozen=True)
class MicroBatch:
    """Tensors of the shape (rows, length)."""

    tokens: Tensor
    targets: Tensor
    weights: Tensor
    documents: Documents | None = None


def micro_batch(
    batch: Batch, rows: slice, device: torch.device, masked: bool, length_multiple: int
) -> MicroBatch:
    """Rows are padded at their end, with no weight, to a multiple of `length_multiple`."""
    padding = ((0, 0), (0, -batch.tokens.shape[1] % length_multiple))

    def place(array: NDArray[np.generic]) -> Tensor:
        tensor = torch.from_numpy(array)
        staged = tensor.pin_memory() if device.type == "cuda" else tensor
        return staged.to(device, non_blocking=True)

    tokens, targets, weights = (
        place(np.pad(array[rows], padding))
        for array in (batch.tokens, batch.targets, batch.weights)
    )
    if not masked:
        return MicroBatch(tokens, targets, weights)
    segments = np.pad(batch.segments[rows], padding, mode="edge")
    starts = np.flatnonzero(np.diff(segments, prepend=segments[:, :1] - 1))
    bounds = np.append(starts, segments.size).astype(np.int32)
    positions = np.pad(batch.positions[rows], padding)
    documents = Documents(place(positions), place(segments), place(bounds))
    return MicroBatch(tokens, targets, weights, documents)
