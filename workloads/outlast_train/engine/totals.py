"""The one job-wide reduction of a step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outlast_core.attempt import CorruptionError, Wishes
from outlast_train.engine.norms import GradientNorms
from outlast_train.engine.share import DIGEST_MODULUS, Share
from outlast_train.model.micro_batch import on_device
from outlast_train.parallel.audit import Books
from outlast_train.parallel.stage import Stage

# A digest travels as two halves, whose sums fp64 holds exactly.
_HALF = 2**27


class Tally(NamedTuple):
    """Sums over a share, or over a whole batch."""

    targets: float
    pairs: float
    gain: float
    wins: float
    """The pairs whose gain is positive."""

    @property
    def terms(self) -> float:
        """What the summed loss is divided by."""
        return self.pairs or max(self.targets, 1)

    def reward_margin(self, beta: float) -> float | None:
        return beta * self.gain / self.pairs if self.pairs else None

    @property
    def reward_accuracy(self) -> float | None:
        return self.wins / self.pairs if self.pairs else None


def tally_of(share: Share, device: torch.device) -> Tensor:
    gains = share.gains(device)
    known = on_device(np.array([share.targets, len(gains)], np.float64), device)
    return torch.cat([known, torch.stack([gains, (gains > 0).double()]).sum(1)])


@dataclass(frozen=True)
class Totals:
    """The same on every rank, but for `own`. The loss and the norm are per target, or per pair."""

    loss: float
    grad_norm: float
    tally: Tally
    digest: int
    wishes: Wishes
    balanced: bool
    """Whether the step's collectives delivered what they were given."""
    own: Tensor
    """This rank's loss, the squared norm of its gradients, and its `Books`."""
    layer_grad_norms: dict[str, float]
    source_losses: dict[int, float]

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + self.grad_norm)


def reduce_step(
    stage: Stage,
    norms: GradientNorms,
    loss: Tensor,
    gradients: dict[str, Tensor],
    share: Share,
    wishes: Wishes,
) -> Totals:
    counts = speaks_for_replica(stage)
    whole, by_layer = norms.squared(gradients)
    own = torch.cat([torch.stack([loss * counts, whole]), stage.audit.close_books()])
    digest = divmod(share.digest * counts, _HALF)
    known = np.array([*digest, wishes.save, wishes.stop, wishes.no_room], np.float64)
    parts = [tally_of(share, stage.device) * counts, on_device(known, stage.device), own, by_layer]
    if share.by_source:
        parts.append(share.by_source.sums() * counts)
    sums = iter(stage.audit.sum_over_ranks(torch.cat(parts)))
    tally = Tally(*islice(sums, len(Tally._fields)))
    high, low, save, stop, no_room, total, squares, *books = islice(sums, len(known) + len(own))
    layers = _layer_norms(norms.layers, sums, tally.terms)
    return Totals(
        loss=total / tally.terms,
        grad_norm=math.sqrt(squares) / tally.terms,
        tally=tally,
        digest=(int(high) * _HALF + int(low)) % DIGEST_MODULUS,
        wishes=Wishes(save=save > 0, stop=stop > 0, no_room=no_room > 0),
        balanced=Books(*books).balance(),
        own=own,
        layer_grad_norms=layers,
        # A single source's sums are the step's.
        source_losses=_source_losses(list(sums) or [total, tally.pairs or tally.targets]),
    )


def _layer_norms(layers: list[str], squares: Iterator[float], terms: float) -> dict[str, float]:
    return {layer: math.sqrt(next(squares)) / terms for layer in layers}


def _source_losses(sums: list[float]) -> dict[int, float]:
    count = len(sums) // 2
    return {source: sums[source] / terms for source, terms in enumerate(sums[count:]) if terms}


def bits_per_byte(names: list[str], sums: list[float]) -> tuple[float | None, dict[str, float]]:
    """Of all sources and of each. `sums` are each one's nats, and then each one's bytes."""
    nats, size = sum(sums[: len(sums) // 2]), sum(sums[len(sums) // 2 :])
    by_source = {names[at]: each / math.log(2) for at, each in _source_losses(sums).items()}
    return nats / size / math.log(2) if size else None, by_source


def checked_sum(stage: Stage, values: Tensor, during: str) -> list[float]:
    """The sum over all ranks, after passes that have no second try."""
    sums = stage.audit.sum_over_ranks(torch.cat([values, stage.audit.close_books()]))
    if not Books(*sums[len(values) :]).balance():
        raise CorruptionError(f"a collective returned garbage during {during}")
    return sums[: len(values)]


def speaks_for_replica(stage: Stage) -> bool:
    """One rank does for each."""
    place = stage.groups.place
    return place.peer == 0 and place.stage == stage.layout.pp - 1
