"""The one job-wide reduction of a step."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outlast_core.attempt import CorruptionError, Wishes
from outlast_train.engine.share import DIGEST_MODULUS, Share
from outlast_train.model.micro_batch import on_device
from outlast_train.parallel.audit import Books
from outlast_train.parallel.pieces import is_original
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

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + self.grad_norm)


def reduce_step(
    stage: Stage, loss: Tensor, gradients: dict[str, Tensor], share: Share, wishes: Wishes
) -> Totals:
    counts = speaks_for_replica(stage)
    measured = torch.stack([loss * counts, _squared_norm(stage, gradients)])
    own = torch.cat([measured, stage.audit.close_books()])
    digest = divmod(share.digest * counts, _HALF)
    known = own.new_tensor([*digest, wishes.save, wishes.stop, wishes.no_room])
    counted = tally_of(share, stage.device) * counts
    sums = stage.audit.sum_over_ranks(torch.cat([counted, known, own]))
    tally = Tally(*sums[: len(counted)])
    high, low, save, stop, no_room, total, squares, *books = sums[len(counted) :]
    return Totals(
        loss=total / tally.terms,
        grad_norm=math.sqrt(squares) / tally.terms,
        tally=tally,
        digest=(int(high) * _HALF + int(low)) % DIGEST_MODULUS,
        wishes=Wishes(save=save > 0, stop=stop > 0, no_room=no_room > 0),
        balanced=Books(*books).balance(),
        own=own,
    )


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


def _squared_norm(stage: Stage, gradients: dict[str, Tensor]) -> Tensor:
    # Row by row, then in fp64: one fp32 sum over a large matrix would depend on how it is split.
    norms = {
        name: torch.linalg.vector_norm(torch.atleast_2d(gradient), dim=1)
        for name, gradient in gradients.items()
    }
    # A copy adds nothing, unless it is not finite.
    place = stage.groups.place
    counted = [n if is_original(stage.tensors[name], place) else n * 0 for name, n in norms.items()]
    return torch.cat(counted).double().square().sum()
