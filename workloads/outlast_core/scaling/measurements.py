"""Finished runs, as a fit takes them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

SizeName = Literal["flopsPerToken", "params"]


class Measurement(NamedTuple):
    place: str
    """Its output, or its file and line."""
    flops: float
    size: float
    tokens: float
    loss: float
    batch_tokens: float | None = None
    learning_rate: float | None = None


@dataclass(frozen=True)
class Measurements:
    runs: list[Measurement]
    size_name: SizeName
    loss_name: str
    notes: list[str]
