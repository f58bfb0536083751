"""Finds a collective that returned garbage, as an aborted NCCL one can with no error.

Each rank books what it sends and what it receives. Over all ranks, the books must balance.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from outlast_core.attempt import CorruptionError
from outlast_train.parallel.waiting import waiting

# About a hundred times what rounding in fp32 leaves, relative to the size of the terms.
_SUM_TOLERANCE = 1e-4
_NEGLIGIBLE = 1e-12


class Books(NamedTuple):
    """A rank's entries, or their sum over all ranks."""

    copies: float
    """The fingerprints of all that was sent, less those of all that arrived."""
    terms: float
    """The sum of all values that went into reductions."""
    results: float
    """The sum of all that came out."""
    scale: float
    """The squared size of the terms, which rounding errors grow with."""

    def balance(self) -> bool:
        if self.copies != 0:
            return False
        # Terms that were not finite when they were sent are no fault of the collective.
        allowed = _SUM_TOLERANCE * math.sqrt(self.scale) + _NEGLIGIBLE
        return not math.isfinite(allowed) or abs(self.terms - self.results) <= allowed


class Audit:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: dict[str, list[Tensor]] = {name: [] for name in Books._fields}
        self._rounds = 0
        self.lineage = 0
        """A checksum of every job-wide sum so far, as this rank saw it."""

    def sent(self, tensor: Tensor, receivers: int = 1) -> None:
        self._entries["copies"].append(_fingerprint(tensor, 1) * receivers)

    def received(self, tensor: Tensor, senders: int = 1) -> None:
        self._entries["copies"].append(-_fingerprint(tensor, senders))

    def contributed(self, terms: Tensor) -> None:
        total = terms.sum().double()
        self._entries["terms"].append(total)
        self._entries["scale"].append(terms.dot(terms) + total.square())

    def reduced(self, result: Tensor) -> None:
        self._entries["results"].append(result.sum().double())

    def close_books(self) -> Tensor:
        """This rank's `Books` since the last call."""
        zero = torch.zeros((), dtype=torch.float64, device=self._device)
        books = torch.stack([torch.stack([zero, *made]).sum() for made in self._entries.values()])
        self._entries = {name: [] for name in Books._fields}
        return books

    def sum_over_ranks(self, values: Tensor) -> list[float]:
        """NaN where any rank's value is not finite. Raises if the sum itself is garbage."""
        rank, size = dist.get_rank(), dist.get_world_size()
        self._rounds += 1
        # Of a sum that all ranks know, and new each time, so that a stale buffer fails too.
        stamp = xxhash.xxh32_intdigest(b"", self._rounds) % 2**24 + 1
        finite = values.nan_to_num(0, 0, 0)
        # No part is negative, so none cancels, and the mirror agrees in any order of summation.
        parts = finite.clamp(min=0), (-finite).clamp(min=0), (finite != values).double()
        message = torch.cat([*parts, values.new_full((1,), stamp * (rank + 1))])
        sums, mirror = np.split(_all_reduce(torch.cat([message, -message])), 2)
        with np.errstate(all="ignore"):
            mirrored = (abs(sums + mirror) <= 1e-12 * sums).all()
        if not (
            mirrored and np.isfinite(sums).all() and sums[-1] == stamp * math.comb(size + 1, 2)
        ):
            # The others may have the right sum and go on, so there is no agreeing on a second try.
            # Nor is this rank a suspect: what any rank spoils reaches the others.
            raise CorruptionError(f"an all-reduce returned garbage to rank {rank}")
        self.lineage = xxhash.xxh3_64_intdigest(sums.tobytes(), self.lineage) % 2**53
        positive, negative, not_finite = sums[:-1].reshape(3, -1)
        return np.where(not_finite, np.nan, positive - negative).tolist()


@waiting()
def _all_reduce(values: Tensor) -> NDArray[np.float64]:
    if dist.get_world_size() > 1:
        dist.all_reduce(values)
    return values.cpu().numpy()


def _fingerprint(tensor: Tensor, parts: int) -> Tensor:
    """A whole number: the sum of a checksum of each of the tensor's equal parts."""
    bits = tensor.detach().view(parts, -1).view(torch.int16)
    if bits.is_cpu and not bits.is_meta:
        total = sum(xxhash.xxh3_64(part).intdigest() % 2**32 for part in bits.numpy())
        return torch.tensor(total, dtype=torch.float64)
    # A sum that wraps around: a wider one would first make a wider copy.
    return bits.sum(1, dtype=torch.int16).sum().double()
