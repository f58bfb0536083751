"""Why each attempt ended, and what that cost."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from outlast_core.output.log import Claim, Rollback
from outlast_observability.report.clock import Clock
from outlast_observability.report.notices import Notice
from outlast_observability.report.run import Run

Kind = Literal["failure", "planned", "unknown"]

_FAILURES = {
    "NodeLost": "Node lost",
    "RankFailed": "Rank failed",
    "RankHung": "Rank hung",
    "OutOfMemory": "Out of memory",
    "WrongResult": "Wrong result",
    "NotFinite": "Loss not finite",
    "CheckpointDamaged": "Checkpoint damaged",
    "HeadLost": "Head lost",
}
_PLANNED = {
    "Shrinking": "Shrank",
    "Growing": "Grew",
    "Regrouping": "Regrouped",
    "Stopping": "Stopped",
    "Stopped": "Stopped",
}
# One of these is a new head's word on the time since the head before.
_SUCCESSIONS = {"HeadReplaced": "Head replaced", "HeadResumed": "Stopped"}
# These also come while training goes on, so they explain only what nothing else does.
_LAST_RESORTS = {"SnapshotLost": "Snapshot lost", "StoreUnavailable": "Store unavailable"}


class Cause(NamedTuple):
    kind: Kind
    title: str
    message: str
    notice: Notice | None = None
    """The one that it was taken from."""


@dataclass(frozen=True)
class Interruption:
    time: float
    step: int
    """The last before it."""
    cause: Cause
    down: float | None
    """Seconds without training. None until training has resumed."""
    repeated_steps: int = 0
    repeated_seconds: float = 0.0

    @property
    def cost(self) -> float:
        return (self.down or 0.0) + self.repeated_seconds


class Failure(NamedTuple):
    time: float
    machine: str = ""


def interruptions_of(run: Run, clock: Clock) -> list[Interruption]:
    """Faults with no step between them are one interruption."""
    taken, found = run.taken, []
    rollbacks = [entry for _, entry in run.log.events(Rollback)]
    undone = np.flatnonzero(~run.kept)
    for index, said in enumerate(_said_about_each_attempt(run, clock)):
        after = run.attempts[index].stop
        at, step = float(clock.ended_at[after - 1]), int(taken["step"][after - 1])
        ended = _identity(run, after - 1)
        resumed = _identity(run, after) if after < len(taken) else (math.inf, math.inf)
        rolled = [entry for entry in rollbacks if ended <= (entry.epoch, entry.attempt) < resumed]
        if after == len(taken):
            if step < run.log.job.training.steps and not run.log.finished:
                cause = _cause(said, rolled, new_head=run.log.epoch > ended[0], run=run, at=at)
                found += [Interruption(at, step, cause, None)] if cause else []
            break
        cause = _cause(said, rolled, new_head=resumed[0] > ended[0], run=run, at=at)
        if cuts := [c.step for c in run.log.cuts if ended[0] <= c.epoch < resumed[0]]:
            back = Cause("planned", "Rewound", f"the steps after {min(cuts):,} were set aside")
            cause = back if min(cuts) < step else cause
        cause = cause or _last_resort(said)
        theirs = (undone < after) & (taken["step"][undone] >= taken["step"][after])
        repeated, undone = clock.work[undone[theirs]], undone[~theirs]
        down = float(clock.down[after])
        found.append(Interruption(at, step, cause, down, len(repeated), float(repeated.sum())))
    return found


def failures_of(run: Run, interruptions: list[Interruption]) -> list[Failure]:
    """Each one, as `outlast_failures_total` counts them, with or without a step between."""
    told = {notice for notice in run.notices if notice.reason in _FAILURES and not notice.ending}
    launches = [i for i, notice in enumerate(run.notices) if notice.reason == "AttemptStarted"]
    for begin, end in pairwise([*launches, len(run.notices)]):
        said = run.notices[begin:end]
        if any(notice.reason == "RolledBack" for notice in said):
            told.update(filter(None, [_trouble(said)]))
            continue
        cause = _failure(said) or _plan(said)
        cause = cause or (_last_resort(said) if end < len(run.notices) else None)
        if cause and cause.kind == "failure" and cause.notice:
            told.add(cause.notice)
    # Such as a rollback whose notices are gone.
    inferred = (
        i for i in interruptions if i.cause.kind == "failure" and i.cause.notice not in told
    )
    failures = [Failure(notice.time, notice.suspect) for notice in told]
    return sorted(failures + [Failure(each.time) for each in inferred])


def _identity(run: Run, row: int) -> tuple[float, float]:
    return run.taken["epoch"][row], run.taken["attempt"][row]


def _said_about_each_attempt(run: Run, clock: Clock) -> list[list[Notice]]:
    """Divided at the heads' own announcements, because steps bear another machine's time."""
    launches = [notice.time for notice in run.notices if notice.reason == "AttemptStarted"]
    times, bounds, earlier = [notice.time for notice in run.notices], [], -math.inf
    for attempt in run.attempts:
        first_step = float(clock.ended_at[attempt.start])
        before = bisect_right(launches, first_step)
        launched = launches[before - 1] if before and launches[before - 1] > earlier else first_step
        bounds.append(bisect_left(times, launched))
        earlier = first_step
    return [run.notices[a:b] for a, b in zip(bounds, [*bounds[1:], len(times)], strict=False)]


def _cause(
    said: list[Notice], rolled: list[Rollback], new_head: bool, run: Run, at: float
) -> Cause | None:
    if rolled:
        return _rollback(rolled[-1], said)
    if failure := _failure(said):
        return failure
    if new_head and not any(n.ending or n.reason in ("Stopping", *_SUCCESSIONS) for n in said):
        claimed = next((time for time in run.log.times(Claim) if time > at), math.inf)
        if said and said[0].time < claimed:
            return Cause("failure", "Head lost", "it logged no end, and a new head took over")
        return Cause("unknown", "New head", "no stored log says why")
    return _plan(said)


def _failure(said: list[Notice]) -> Cause | None:
    for notice in said:
        if notice.reason in _FAILURES or notice.ending == "Failed":
            title = "Job failed" if notice.ending else _FAILURES[notice.reason]
            return Cause("failure", title, notice.message, notice)
    return None


def _plan(said: list[Notice]) -> Cause | None:
    # Only the next head knows whether a stop was a handover.
    for titles in _SUCCESSIONS, _PLANNED:
        if notice := next((n for n in said if n.reason in titles), None):
            return Cause("planned", titles[notice.reason], notice.message, notice)
    return None


def _trouble(said: list[Notice]) -> Notice | None:
    """What led to a rollback."""
    return next((n for n in reversed(said) if n.reason in ("LossSpike", "NotFinite")), None)


def _rollback(entry: Rollback, said: list[Notice]) -> Cause:
    notice = _trouble(said)
    message = notice.message if notice else f"the loss went wrong at step {entry.onset:,}"
    if skipped := sum(phase.skip_steps for phase in entry.skipped):
        message += f"; batches skipped so far: {skipped:,}"
    return Cause("failure", "Rolled back", message, notice)


def _last_resort(said: list[Notice]) -> Cause:
    # Only what came just before the next launch can have ended the attempt.
    for notice in said[-1:]:
        if notice.reason in _LAST_RESORTS:
            return Cause("failure", _LAST_RESORTS[notice.reason], notice.message, notice)
    return Cause("unknown", "Restart", "no stored log says why")
