"""Rows of a step, as the engine takes them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Batch:
    """Every array but `sample_ids` has the shape (rows, sequence length)."""

    tokens: NDArray[np.int64]
    targets: NDArray[np.int64]
    weights: NDArray[np.float32]
    """Each target's weight in the loss: 1, or 0 where it does not count."""
    positions: NDArray[np.int64]
    segments: NDArray[np.int64]
    """Rises along a row. A token attends only within its segment."""
    sample_ids: NDArray[np.int64]
    """For each row, its source and its index there."""


class Batches(Protocol):
    """A pure function of the resolved job: any process gets the same rows, in any order."""

    @property
    def validation_rows(self) -> int:
        """How many rows `validation` has; 0 if the job has no validation data."""

    def training(self, step: int, rows: range) -> Batch:
        """`rows` of the global batch of `step`, which counts from 1."""

    def validation(self, rows: range) -> Batch: ...
