"""The one job-wide reduction of a step."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from outlast_core.attempt import Wishes
from outlast_train.engine.feed import DIGEST_MODULUS, Share
from outlast_train.parallel.pieces import is_original
from outlast_train.parallel.stage import Stage

# A digest travels as two halves, whose sums fp64 holds exactly.
_HALF = 2**27


@dataclass(frozen=True)
class Totals:
    """The same on every rank. The loss and the norm are per target."""

    loss: float
    grad_norm: float
    targets: int
    digest: int
    wishes: Wishes


def reduce_step(
    stage: Stage, loss: Tensor, gradients: dict[str, Tensor], share: Share, wishes: Wishes
) -> Totals:
    counted = (share.targets, *divmod(share.digest, _HALF)) if _counts(stage) else (0, 0, 0)
    measured = torch.stack([loss * _counts(stage), _squared_norm(stage, gradients)])
    known = measured.new_tensor([*counted, wishes.save, wishes.stop])
    total, squares, targets, high, low, save, stop = _sum_over_ranks(torch.cat([measured, known]))
    return Totals(
        loss=total / max(targets, 1),
        grad_norm=math.sqrt(squares) / max(targets, 1),
        targets=round(targets),
        digest=(int(high) * _HALF + int(low)) % DIGEST_MODULUS,
        wishes=Wishes(save=save > 0, stop=stop > 0),
    )


def reduce_validation(stage: Stage, loss: Tensor, targets: float) -> float:
    total, targets = _sum_over_ranks(torch.stack([loss, loss.new_tensor(targets)]) * _counts(stage))
    return total / max(targets, 1)


def _counts(stage: Stage) -> bool:
    """One rank speaks for each replica."""
    place = stage.groups.place
    return place.peer == 0 and place.stage == stage.layout.pp - 1


def _squared_norm(stage: Stage, gradients: dict[str, Tensor]) -> Tensor:
    # Row by row, then in fp64: one fp32 sum over a large matrix would depend on how it is split.
    norms = [
        torch.linalg.vector_norm(torch.atleast_2d(gradient), dim=1)
        for name, gradient in gradients.items()
        if is_original(stage.tensors[name], stage.groups.place)
    ]
    return torch.cat(norms).double().square().sum()


def _sum_over_ranks(values: Tensor) -> list[float]:
    if dist.get_world_size() > 1:
        dist.all_reduce(values)
    return values.tolist()
