"""A replica's part of one batch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from outlast_train.model.micro_batch import MicroBatch

DIGEST_MODULUS = 2**53


@dataclass(frozen=True)
class BySource:
    known: Tensor
    """A zero for each source, and then each one's targets or pairs, or in validation its bytes."""
    sources: Tensor
    """That of each run."""
    runs: Tensor
    """The micro-batches' `log_likelihoods`, with a row for each run."""

    def sums(self) -> Tensor:
        """`known`, with each source's summed loss in place of its zero."""
        return self.known.index_add(0, self.sources, self.runs.sum(1), alpha=-1)


@dataclass(frozen=True)
class Share:
    micro_batches: list[MicroBatch]
    """At least one: a replica with no rows must still join a pass's collectives."""
    targets: float = 0.0
    digest: int = 0
    pair_places: Sequence[int] = ()
    """For each pair of the micro-batches, its place in the batch."""
    by_source: BySource | None = None
    """For the training batches of a job with several sources, and for validation on text."""

    def gains(self, device: torch.device) -> Tensor:
        """Of those pairs, once the last stage has computed them."""
        gains = [batch.pairs.gains for batch in self.micro_batches if batch.pairs]
        return torch.cat(gains) if gains else torch.zeros(0, dtype=torch.float64, device=device)


HostShare = Callable[[], Share]
"""Holds what was read, and puts it on the device when called."""


class Reader(Protocol):
    """Reads a replica's shares. It need not be thread-safe."""

    @property
    def validation_size(self) -> int: ...

    def training(self, batch: int) -> HostShare: ...

    def validation(self, rows: range) -> HostShare:
        """`rows` are those of all replicas."""


def digest_of(rows: Iterable[tuple[int, Iterable[NDArray[Any]]]]) -> int:
    """A sum over rows, so any split gives the same; each hash is seeded with its row's place."""
    hashes = (
        xxhash.xxh3_64_intdigest(b"".join(array.tobytes() for array in arrays), place)
        for place, arrays in rows
    )
    return sum(hashes) % DIGEST_MODULUS
