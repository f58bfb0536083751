"""Divides a run's time, from its first claim to its last step or its export."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from outlast_core.output.log import Claim, Finish
from outlast_observability.report.run import Run
from outlast_observability.report.steps import Floats

Use = Literal["useful", "repeated", "restarts", "pauses", "ends", "stopped", "unrecorded"]
UNCOUNTED: tuple[Use, ...] = ("stopped", "unrecorded")
"""No part of goodput."""

_NEIGHBOURS = 15
_PAUSE_FACTOR = 3
_SHORTEST_PAUSE = 1.0


@dataclass(frozen=True)
class Clock:
    """Each array has a value for each step of `Run.taken`, in seconds."""

    start: float
    ended_at: Floats
    """Never falls, as the steps' own times may when the next attempt has another machine."""
    measured: Floats
    """The time since the step before. NaN unless that one directly precedes it in its attempt."""
    work: Floats
    """What the step itself took."""
    down: Floats
    """Before an attempt's first step, how long nothing trained, less any stop."""
    totals: dict[Use, float]

    @property
    def counted(self) -> float:
        return sum(seconds for use, seconds in self.totals.items() if use not in UNCOUNTED)

    @property
    def goodput(self) -> float | None:
        return self.totals["useful"] / self.counted if self.totals["useful"] else None


def clock_of(run: Run) -> Clock:
    taken, claims = run.taken, run.log.times(Claim)
    start = claims[0] if claims else run.log.created_at
    marks = np.fmax.accumulate(np.concatenate([[start], taken["time"]]))
    elapsed = np.diff(marks)
    first = np.zeros(len(taken), bool)
    first[[attempt.start for attempt in run.attempts]] = True
    # Steps are missing before these, so what that time went into is not known.
    unrecorded = np.diff(taken["step"], prepend=0) > 1
    measured = np.where(first | unrecorded, np.nan, elapsed)
    usual = _usual(measured, run.attempts)

    stopped = np.zeros(len(taken))
    for begin, end in stops_of(run):
        stopped += np.clip(np.minimum(marks[1:], end) - np.maximum(marks[:-1], begin), 0, None)
    stopped[~first] = 0
    spent = np.where(unrecorded, 0, elapsed - stopped)
    paused = measured > np.maximum(_PAUSE_FACTOR * usual, usual + _SHORTEST_PAUSE)
    # Validation is work that the spec asks for.
    paused &= np.isnan(taken["validation_loss"])
    work = np.where(first | paused, np.minimum(usual, spent), spent)
    down = np.where(first, spent - work, 0)
    totals: dict[Use, float] = {
        "useful": work[run.kept].sum(),
        "repeated": work[~run.kept].sum(),
        "restarts": down[1:].sum(),
        "pauses": (spent - work)[paused].sum(),
        "ends": down[:1].sum() + (_export_seconds(run, marks[-1]) if len(taken) else 0),
        "stopped": stopped.sum(),
        "unrecorded": (elapsed - stopped)[unrecorded].sum(),
    }
    return Clock(start, marks[1:], measured, work, down, totals)


def stops_of(run: Run) -> list[tuple[float, float]]:
    """From each time that a head stopped when asked to, until the next one's claim."""
    claims = run.log.times(Claim)
    ends = {bisect_right(claims, n.time): n.time for n in run.notices if n.ending == "Suspended"}
    return [(at, claims[following]) for following, at in ends.items() if following < len(claims)]


def _usual(measured: Floats, attempts: list[slice]) -> Floats:
    """A running median, since layouts and batch sizes change what a step takes."""
    known = ~np.isnan(measured)
    usual = np.full(len(measured), np.median(measured[known]) if known.any() else 0.0)
    for attempt in attempts:
        if len(rows := attempt.start + np.flatnonzero(known[attempt])):
            windows = sliding_window_view(
                np.pad(measured[rows], _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1
            )
            usual[rows] = np.median(windows, axis=1)
            usual[attempt.start] = usual[rows[0]]
    return usual


def _export_seconds(run: Run, last_step: float) -> float:
    """Nothing if a later head exported, which may have been days after."""
    later = (e for e in run.log.entries if isinstance(e.event, Claim | Finish))
    following = next((entry for entry in later if entry.time >= last_step), None)
    return following.time - last_step if following and isinstance(following.event, Finish) else 0.0
