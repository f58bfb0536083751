"""Whether a run needs someone's attention."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from outlast_api.quantities import parse_seconds
from outlast_core.output.log import Claim, Commit
from outlast_core.policy.spikes import BASELINE_STEPS, LASTING_STEPS, spike_level
from outlast_observability.report.clock import Clock, stops_of
from outlast_observability.report.interruptions import Failure, Interruption
from outlast_observability.report.notices import Notice
from outlast_observability.report.run import Run
from outlast_observability.report.words import count, duration, number, percent

_RECENT_STEPS = 32
_HOUR = 3600.0
_SHORTEST_SILENCE = 120.0
_START_SECONDS = 600.0
_PATIENCE = 3
_FAILURES_IN_AN_HOUR = 3
_SLOW = 0.7
_LOW_GOODPUT = 0.8


class Health(NamedTuple):
    tone: Literal["good", "neutral", "warning", "bad"]
    word: str
    why: str
    concerns: Sequence[str] = ()
    training: bool = False


def health_of(
    run: Run, clock: Clock, interruptions: list[Interruption], failures: list[Failure], now: float
) -> Health:
    log, claims = run.log, run.log.times(Claim)
    loss = list(_loss_concerns(run))
    if log.finished:
        steps = count(log.job.training.steps, "step")
        why = f"Trained {steps} and wrote its model."
        return Health("warning" if loss else "good", "Finished", why, loss)
    if not claims:
        return Health("neutral", "Not started", "The data is prepared, and no head has started.")
    if last := run.ending:
        when = f"{duration(now - last.time)} ago: {last.message}"
        if last.ending == "Failed":
            return Health("bad", "Failed", f"Ended {when}", loss)
        if last.ending == "Suspended":
            why = f"The head stopped {when}. The job is suspended, or waits for another head."
            return Health("neutral", "Stopped", why, loss)
    failing = list(_failure_concerns(failures, now))
    if not len(run.steps):
        age = now - claims[0]
        why = f"The first head started {duration(age)} ago."
        why += f" {count(len(failures), 'failure')} so far." if failures else ""
        warned = [f"{n.reason}: {n.message}" for n in run.notices if n.warning][-1:]
        worrying = failing or age > _HOUR
        return Health("warning" if worrying else "neutral", "No step yet", why, warned + failing)
    return _health_of_unended(run, clock, interruptions, now, loss, failing)


def _health_of_unended(
    run: Run,
    clock: Clock,
    interruptions: list[Interruption],
    now: float,
    loss: list[str],
    failing: list[str],
) -> Health:
    log, claims = run.log, run.log.times(Claim)
    silence = now - clock.ended_at[-1]
    ago = f"The last step ended {duration(silence)} ago"
    if run.steps["step"][-1] == log.job.training.steps and silence < _HOUR:
        return Health("neutral", "Finishing", f"{ago}; the model is not written yet.", loss)
    unresolved = [each.cause for each in interruptions if each.down is None]
    concerns = [f"{cause.title}: {cause.message}" for cause in unresolved] + loss
    concerns += [*failing, *_running_concerns(run, clock), *_lasting_warnings(run, now)]
    if silence < -_SHORTEST_SILENCE:
        why = f"The last step lies {duration(-silence)} ahead of this machine's clock."
        return Health("warning", "Unknown", why, loss)
    planned = bool(unresolved) and unresolved[0].kind == "planned"
    resumed = next((at for at in claims if at > clock.ended_at[-1]), -math.inf)
    stops = [end for _, end in stops_of(run) if end > clock.ended_at[-1]]
    resumed = max([resumed, *stops])
    if (planned or stops) and not failing and now - resumed < _START_SECONDS:
        return Health("neutral", "Resuming", f"A head started {duration(now - resumed)} ago.", loss)
    if silence > _longest_silence(run, clock):
        why = f"{ago}. The job is down, hangs, waits for nodes or cannot reach its output."
        return Health("bad", "No recent step", why, concerns)
    if unresolved:
        word = "Pausing" if planned else "Recovering"
        return Health("neutral" if planned else "warning", word, f"{ago}.", concerns)
    if concerns:
        return Health("warning", "Needs attention", f"{ago}.", concerns, training=True)
    return Health("good", "Healthy", f"{ago}.", training=True)


def tokens_per_second(run: Run, clock: Clock, rows: slice | np.ndarray) -> float | None:
    seconds, tokens = clock.measured[rows], run.taken["step_tokens"][rows]
    timed = seconds > 0
    return float(tokens[timed].sum() / seconds[timed].sum()) if timed.any() else None


def latest_rows(run: Run) -> slice:
    attempt = run.attempts[-1]
    return slice(max(attempt.start, attempt.stop - _RECENT_STEPS), attempt.stop)


def _longest_silence(run: Run, clock: Clock) -> float:
    validating = clock.work[~np.isnan(run.taken["validation_loss"])][-1:]
    longest = np.concatenate([clock.work[-_RECENT_STEPS:], validating]).max()
    return max(_SHORTEST_SILENCE, _PATIENCE * float(longest))


def _loss_concerns(run: Run) -> Iterator[str]:
    losses = run.steps["loss"]
    if not np.isfinite(losses[-LASTING_STEPS:]).all():
        yield "The loss is not finite."
        return
    # Against the best stretch so far, so that a slow rise shows as well as a spike.
    earlier = losses[np.isfinite(losses)][:-LASTING_STEPS]
    stretches = earlier[len(earlier) % BASELINE_STEPS :].reshape(-1, BASELINE_STEPS)
    if len(stretches):
        best, latest = stretches[np.median(stretches, axis=1).argmin()], losses[-LASTING_STEPS:]
        if latest.min() > spike_level(best.tolist()):
            was, is_now = number(np.median(best)), number(np.median(latest))
            yield f"The loss has risen from about {was} to {is_now}."


def _failure_concerns(failures: list[Failure], now: float) -> Iterator[str]:
    if (recent := sum(now - each.time < _HOUR for each in failures)) >= _FAILURES_IN_AN_HOUR:
        yield f"{recent} failures in the last hour."


def _running_concerns(run: Run, clock: Clock) -> Iterator[str]:
    if (unsaved := _unsaved_seconds(run, clock)) is not None:
        yield f"It has trained for {duration(unsaved)} without a checkpoint."
    if (share := _share_of_usual_speed(run, clock)) < _SLOW:
        yield f"Throughput is {share:.0%} of what is usual on this many nodes."
    # A young run is mostly its start.
    if clock.counted > _HOUR and clock.goodput and clock.goodput < _LOW_GOODPUT:
        yield f"Goodput is only {percent(clock.goodput)}."


def _lasting_warnings(run: Run, now: float) -> Iterator[str]:
    """Those that end no attempt, and that nothing has taken back."""
    for notice in {(each.reason, each.suspect): each for each in run.notices}.values():
        cures = _cures_of(notice, run, now)
        # A new head judges afresh, and says nothing of what has passed.
        if cures is not None and notice.time >= max(cures + run.log.times(Claim)):
            yield f"{notice.reason}, {duration(now - notice.time)} ago: {notice.message}"


def _cures_of(warning: Notice, run: Run, now: float) -> list[float] | None:
    """The times of what would take it back. None unless it is of a kind that lasts."""

    def times(reason: str, suspect: str = "") -> list[float]:
        return [n.time for n in run.notices if (n.reason, n.suspect) == (reason, suspect)]

    match warning.reason:
        case "Straggler":
            return times("AttemptStarted") + times("NodeQuarantined", warning.suspect)
        case "StoreUnavailable":
            return times("SavesCaughtUp") + run.log.times(Commit)
        case "UploadsSlow":
            return times("SavesCaughtUp")
        case "SnapshotNotCopied":
            # It is repeated for as long as it holds.
            return [*times("AttemptStarted"), now - _HOUR]
        case "SlowTransport":
            # It comes just before the announcement of its own attempt.
            return [at for at in times("AttemptStarted") if at >= warning.time][1:]
    return None


def _unsaved_seconds(run: Run, clock: Clock) -> float | None:
    """None unless that is overdue."""
    assert run.log.creation
    commits = run.log.times(Commit)
    since = commits[-1] if commits else clock.start
    unsaved = float(np.nansum(clock.measured[clock.ended_at > since]))
    # The stored spec is that of the first start, and a later one may have a longer interval.
    interval = max(
        parse_seconds(run.log.creation.spec.checkpoint.max_interval),
        float(np.median(np.diff(commits[-6:]))) if len(commits) > 3 else 0.0,
    )
    return unsaved if unsaved > max(_PATIENCE * interval, _longest_silence(run, clock)) else None


def _share_of_usual_speed(run: Run, clock: Clock) -> float:
    """By medians, which a step that validates does not move."""
    taken = run.taken
    alike = (taken["nodes"] == taken["nodes"][-1]) & (clock.measured > 0)
    rates = taken["step_tokens"][alike] / clock.measured[alike]
    if len(rates) < 3 * _RECENT_STEPS or not (usual := np.median(rates)):
        return 1.0
    return float(np.median(rates[-_RECENT_STEPS:]) / usual)
