"""Computes a suspicious step again, to tell bad hardware from bad numbers."""

import math
from collections import deque
from collections.abc import Callable
from itertools import chain
from statistics import median

import torch.distributed as dist
from torch import Tensor

from outlast_core.attempt import CorruptionError, NumericsError
from outlast_core.planning.layout import Layout
from outlast_train.engine.totals import Totals
from outlast_train.parallel.audit import Books
from outlast_train.parallel.pieces import Place
from outlast_train.parallel.stage import Stage

_RECENT_STEPS = 32
_OVER_THE_MEDIAN = 4.0
# So that a lasting rise is computed twice only where it begins.
_OVER_THE_LAST = 1.5
# Some CUDA kernels sum in no fixed order, so two sound results need not be equal.
_TOLERANCE = 0.01

Outcome = tuple[dict[str, Tensor], Totals]


class Guard:
    """Decides by job-wide totals alone, so all ranks take the same branch."""

    def __init__(self, stage: Stage, usual_grad_norm: float | None) -> None:
        self._stage = stage
        self._norms = deque([usual_grad_norm] if usual_grad_norm else [], _RECENT_STEPS)

    def trusted(self, step: int, compute: Callable[[], Outcome]) -> Outcome:
        """Gradients and totals that may reach the weights."""
        gradients, totals = compute()
        if not (totals.balanced and totals.finite) or self._is_outlier(totals.grad_norm):
            first = totals
            del gradients
            # The working copies of the weights may be what was wrong.
            self._stage.masters.publish()
            gradients, totals = compute()
            self._compare(step, first, totals)
        if totals.grad_norm:
            self._norms.append(totals.grad_norm)
        return gradients, totals

    def _is_outlier(self, norm: float) -> bool:
        norms = self._norms
        return bool(norms) and norm > max(
            _OVER_THE_MEDIAN * median(norms), _OVER_THE_LAST * norms[-1]
        )

    def _compare(self, step: int, first: Totals, second: Totals) -> None:
        if not (first.balanced and second.balanced):
            problem = f"a collective returned garbage in step {step}"
        elif not (first.finite or second.finite):
            raise NumericsError(f"step {step} has {_described(second)}", step)
        elif _differ(first.loss, second.loss) or _differ(first.grad_norm, second.grad_norm):
            problem = f"step {step} had {_described(first)}, and then {_described(second)}"
        else:
            return
        raise CorruptionError(problem, self._suspects(first, second))

    def _suspects(self, first: Totals, second: Totals) -> tuple[int, ...]:
        """The ranks whose own work changed, or else those whose reduced gradients did."""
        layout = self._stage.layout
        loss, reduced, *books = map(_differ, first.own.tolist(), second.own.tolist(), strict=True)
        unreduced = books[Books._fields.index("scale")] if layout.dp > 1 else reduced
        marks = first.own.new_zeros(layout.world_size, 2)
        marks[dist.get_rank()] = marks.new_tensor([loss or unreduced, reduced])
        sums = self._stage.audit.sum_over_ranks(marks.flatten())
        own, others = ([rank for rank, mark in enumerate(sums[kind::2]) if mark] for kind in (0, 1))
        ranks = own or others
        norms = first.layer_grad_norms, second.layer_grad_norms
        changed = [layer for layer in norms[0] if _differ(*(each[layer] for each in norms))]
        if changed and not _differ(first.loss, second.loss):
            # A wrong gradient spreads to the layers before its own, and to none after.
            stage = _stage_of(changed[-1], layout)
            ranks = [rank for rank in ranks if Place.of(rank, layout).stage == stage]
        return tuple(ranks)


def _stage_of(layer: str, layout: Layout) -> int:
    stages = {"embedding": 0, "head": layout.pp - 1}
    for stage in range(layout.pp):
        stages |= dict.fromkeys(map(str, chain(*layout.chunks_of(stage))), stage)
    return stages[layer]


def _differ(first: float, second: float) -> bool:
    if math.isfinite(first) or math.isfinite(second):
        return not math.isclose(first, second, rel_tol=_TOLERANCE)
    return False


def _described(totals: Totals) -> str:
    return f"the loss {totals.loss:g} and the gradient norm {totals.grad_norm:g}"
