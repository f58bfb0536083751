"""The laws that a set of runs supports: each budget's best point, and then a line through them."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
from pydantic import computed_field

from outlast_api.errors import InputError
from outlast_api.redaction import redact
from outlast_api.schema import Record
from outlast_core.scaling.measurements import Measurement, Measurements, SizeName
from outlast_core.scaling.regression import FEWEST_POINTS, FittedLaw, fit_law
from outlast_core.scaling.sweep import SAME_BUDGET

_NEAR_BEST = 1.0025
"""The paper takes every setting within 0.25% of the best loss as optimal."""
_NOTES_SHOWN = 20


class Curve(Record):
    """One budget of an IsoFLOP sweep."""

    flops: float
    points: list[tuple[float, float]]
    """Each size with its loss."""


class Fit(Record):
    """A law is None unless the runs support it."""

    size_name: SizeName
    loss_name: str
    runs: int
    size: FittedLaw | None = None
    tokens: FittedLaw | None = None
    loss: FittedLaw | None = None
    batch_tokens: FittedLaw | None = None
    learning_rate: FittedLaw | None = None
    curves: list[Curve] = []
    notes: list[str] = []

    @property
    def laws(self) -> dict[str, FittedLaw]:
        """Those that it has, by what each gives."""
        laws = {
            self.size_name: self.size,
            "tokens": self.tokens,
            self.loss_name: self.loss,
            "batchTokens": self.batch_tokens,
            "learningRate": self.learning_rate,
        }
        return {name: law for name, law in laws.items() if law}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def a(self) -> float | None:
        return self.size.exponent if self.size else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def b(self) -> float | None:
        return self.tokens.exponent if self.tokens else None


class _Budget(NamedTuple):
    flops: float
    by_size: list[list[Measurement]]
    """In rising size. Each has a run for each setting, with the mean loss of its repeats."""


class _NoMinimumError(Exception):
    pass


def fit_of(measured: Measurements) -> Fit:
    """Raises InputError if the runs support no law at all."""
    budgets, notes = _budgets(measured.runs), list(measured.notes)
    sized = [budget for budget in budgets if len(budget.by_size) > 1]
    tuned = [budget for budget in budgets if max(map(len, budget.by_size)) > 1]
    laws = _laws("the allocation", sized, _best_size, notes)
    laws |= _laws("the batch size", tuned, _best_batch, notes)
    laws |= _laws("the learning rate", tuned, _best_rate, notes)
    if not laws:
        needs = (
            f"a law needs {FEWEST_POINTS} budgets of compute, each with a minimum between other "
            f"runs of that compute; the input has {len(measured.runs):,} runs at "
            f"{len(budgets):,} budgets"
        )
        raise InputError("\n".join([f"no fit: {needs}", *shortened(notes)]))
    return Fit(
        size_name=measured.size_name,
        loss_name=measured.loss_name,
        runs=len(measured.runs),
        curves=[Curve(flops=each.flops, points=_curve(each)) for each in sized],
        # They quote URIs, and paths that need not be valid UTF-8.
        notes=[redact(note).encode(errors="replace").decode() for note in notes],
        **laws,
    )


def shortened(notes: list[str]) -> list[str]:
    more = len(notes) - _NOTES_SHOWN
    return notes if more <= 0 else [f"{more:,} more notes, and:", *notes[more:]]


def _laws(
    subject: str,
    budgets: Sequence[_Budget],
    best_of: Callable[[_Budget], dict[str, float]],
    notes: list[str],
) -> dict[str, FittedLaw]:
    """By `Fit`'s field. Adds to `notes` what it leaves out."""
    bests = {}
    for budget in budgets:
        try:
            bests[budget.flops] = best_of(budget)
        except _NoMinimumError as why:
            notes.append(f"{budget.flops:.3g} FLOPs: left out of {subject}, since {why}")
    if len(bests) < FEWEST_POINTS:
        if budgets:
            notes.append(f"no law for {subject}: budgets with a minimum: {len(bests)}, too few")
        return {}
    try:
        return {
            name: fit_law([(at, best[name]) for at, best in bests.items()], name == "loss")
            for name in next(iter(bests.values()))
        }
    except OverflowError, ValueError:
        notes.append(f"no law for {subject}: the minima are nowhere near a power law")
        return {}


def _budgets(runs: Iterable[Measurement]) -> list[_Budget]:
    groups: list[list[Measurement]] = []
    for run in sorted(runs, key=lambda run: run.flops):
        if not groups or run.flops > groups[-1][0].flops * SAME_BUDGET:
            groups.append([])
        groups[-1].append(run)
    return [_budget(group) for group in groups]


def _budget(runs: list[Measurement]) -> _Budget:
    settings = _grouped(runs, lambda run: (run.size, run.batch_tokens, run.learning_rate))
    means = [same[0]._replace(loss=fmean(run.loss for run in same)) for same in settings]
    by_size = _grouped(sorted(means, key=lambda run: run.size), lambda run: run.size)
    return _Budget(geometric_mean(run.flops for run in runs), by_size)


def _grouped(
    runs: Iterable[Measurement], key: Callable[[Measurement], Hashable]
) -> list[list[Measurement]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _lowest(runs: Iterable[Measurement]) -> Measurement:
    return min(runs, key=lambda run: run.loss)


def _curve(budget: _Budget) -> list[tuple[float, float]]:
    return [(best.size, best.loss) for best in map(_lowest, budget.by_size)]


def _best_size(budget: _Budget) -> dict[str, float]:
    """A parabola through the lowest three: the far ends of a curve would bend one through all."""
    runs = [_lowest(each) for each in budget.by_size]
    best = _lowest(runs)
    _check_inside("size", best.size, [run.size for run in runs])
    three = runs[runs.index(best) - 1 :][:3]
    x = np.log([run.size / best.size for run in three])
    parabola = np.polyfit(x, [run.loss for run in three], 2)
    offset = float(np.clip(-parabola[1] / (2 * parabola[0]), x[0], x[2]))
    tokens = np.interp(offset, x, np.log([run.tokens * budget.flops / run.flops for run in three]))
    if not (loss := float(np.polyval(parabola, offset))) > 0:
        raise _NoMinimumError("a run next to the best is far off, as if it had diverged")
    return {"size": best.size * math.exp(offset), "tokens": math.exp(tokens), "loss": loss}


def _best_batch(budget: _Budget) -> dict[str, float]:
    return _best_setting(budget, "batch_tokens", "batch")


def _best_rate(budget: _Budget) -> dict[str, float]:
    return _best_setting(budget, "learning_rate", "rate")


def _best_setting(budget: _Budget, field: str, word: str) -> dict[str, float]:
    runs = _lowest_grid(budget)
    tried = [value for run in runs if (value := getattr(run, field))]
    if len(tried) < len(runs):
        raise _NoMinimumError(f"a run does not give its {word}")
    best = _lowest(runs)
    _check_inside(word, getattr(best, field), tried)
    near = [getattr(run, field) for run in runs if run.loss <= best.loss * _NEAR_BEST]
    return {field: geometric_mean(near)}


def _lowest_grid(budget: _Budget) -> list[Measurement]:
    """The runs of the best size among those that were tried with several settings."""
    grids = (runs for runs in budget.by_size if len(runs) > 1)
    return min(grids, key=lambda runs: _lowest(runs).loss)


def _check_inside(word: str, best: float, tried: list[float]) -> None:
    if (count := len(set(tried))) < FEWEST_POINTS:
        raise _NoMinimumError(f"a minimum needs {FEWEST_POINTS} values of the {word}, not {count}")
    if best in (min(tried), max(tried)):
        side, beyond = ("smallest", "smaller") if best == min(tried) else ("largest", "larger")
        raise _NoMinimumError(
            f"its minimum is at an edge, the {side} {word} ({best:.3g}); add {beyond} ones"
        )
