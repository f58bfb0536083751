"""Divides a run's time, from its first claim to its last step or its export."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise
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
    missing = np.maximum(np.diff(taken["step"], prepend=0) - 1, 0)
    measured = np.where(first | (missing > 0), np.nan, elapsed)
    usual = _usual(measured, run.attempts)

    stopped = np.zeros(len(taken))
    for begin, end in stops_of(run):
        stopped += np.clip(np.minimum(marks[1:], end) - np.maximum(marks[:-1], begin), 0, None)
    stopped[~first] = 0
    # What the time around missing steps went into is not known, unless a restart lies there too.
    gaps = np.where(missing > 0, elapsed - stopped, 0)
    unrecorded = np.where(first, np.minimum(gaps, missing * usual), gaps)
    spent = elapsed - stopped - unrecorded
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
        "unrecorded": unrecorded.sum(),
    }
    return Clock(start, marks[1:], measured, work, down, totals)


def stops_of(run: Run) -> list[tuple[float, float]]:
    """The times between two heads in which the job did not hold its nodes throughout."""
    claims, times = run.log.times(Claim), [notice.time for notice in run.notices]
    spans = pairwise(bisect_left(times, at) for at in [*claims, math.inf])
    heads = zip(claims, (run.notices[begin:end] for begin, end in spans), strict=True)
    stops = []
    for (claimed, old), (replaced, new) in pairwise(heads):
        reasons = {notice.reason for notice in new}
        ended = next((notice.time for notice in old if notice.ending), None)
        # The new head's word counts. Without it, an orderly end is taken for a stop.
        if "HeadResumed" in reasons or (ended and "HeadReplaced" not in reasons):
            stepped = run.taken["time"][run.taken["time"] <= replaced].max(initial=claimed)
            last_seen = max([float(stepped), *(notice.time for notice in old)])
            stops.append((ended or last_seen, replaced))
    return stops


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
