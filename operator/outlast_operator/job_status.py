"""Turns the supervisor's report and the state of the pods into a phase and conditions."""

import math
from datetime import datetime, timedelta

from outlast_api.redaction import redact
from outlast_api.report import Phase, Report
from outlast_api.status import FINAL_PHASES, Condition, JobStatus
from outlast_operator.observation import Cause, Observation, Pod, State

MAX_MESSAGE = 4096
WRITE_INTERVAL = timedelta(seconds=5)
PODS_READY = Cause("PodsReady", "")
_PROGRESS = {
    "dp",
    "tp",
    "pp",
    "attempt",
    "step",
    "steps",
    "checkpoint_step",
    "parameters",
    "records",
    "transport",
}
_MEASURES = {"loss", "validation_loss", "reward_margin", "reward_accuracy"}
_RESTLESS = dict.fromkeys({"step", "message", "tokens_per_second", "time_left", *_MEASURES}, True)
_TIME_UNITS = ("d", 86400), ("h", 3600), ("m", 60), ("s", 1)


def with_progress(status: JobStatus, report: Report | None) -> JobStatus:
    """A new head reports blanks until it has read the output; the last known values stay."""
    if report is None:
        return status
    known = {name: value for name, value in report if name in _PROGRESS and value}
    for name, value in report:
        if name in _MEASURES and value is not None and math.isfinite(value):  # JSON holds no NaN
            known[name] = round(value, 4)
    speed = round(report.tokens_per_second, 1) if report.tokens_per_second else None
    if report.dp:
        known["layout"] = f"dp{report.dp}-tp{report.tp}-pp{report.pp}"
    left = _two_units(report.seconds_left) if report.seconds_left else None
    return status.model_copy(
        update=known | {"nodes": len(report.nodes), "tokens_per_second": speed, "time_left": left}
    )


def _two_units(seconds: float) -> str:
    """As kubectl shows an age, such as 3d4h."""
    rest, parts = math.ceil(seconds), list[str]()
    for unit, size in _TIME_UNITS:
        amount, rest = divmod(rest, size)
        parts += [f"{amount}{unit}"] if amount or parts else []
    return "".join(parts[:2])


def paced(stored: JobStatus, status: JobStatus, seen: Observation) -> JobStatus:
    """What changes with every step, or every try of the scheduler's, waits for the next write."""
    if status == stored or not seen.written or seen.now >= seen.written + WRITE_INTERVAL:
        return status
    restless = _RESTLESS | {"conditions": {"__all__": {"message"}}}
    same = stored.model_dump(exclude=restless) == status.model_dump(exclude=restless)
    return stored if same else status


def current_phase(
    stored: JobStatus, seen: Observation, head: Pod | None, pods: Cause
) -> tuple[Phase, Cause]:
    """The phase of a job that has not ended. `head` is the active one, if there is one."""
    waiting: Phase = "Recovering" if stored.start_time else "Pending"
    report = seen.report if head else None
    if report and report.phase == "Running":
        return "Running", Cause(report.reason, report.message)
    if report:
        # The supervisor knows that it lacks nodes, but not why.
        lacks_nodes = report.reason == "WaitingForNodes" or report.nodes_unneeded
        if not lacks_nodes or pods == PODS_READY:
            return waiting, Cause(report.reason, report.message)
        return waiting, Cause(pods.reason, "; ".join(filter(None, [report.message, pods.message])))
    if head and head.state is State.READY and seen.silence and stored.phase != "Suspended":
        # Training does not depend on the operator, so it most likely goes on.
        return stored.phase, Cause("HeadNotAnswering", f"pod {head.name}: {seen.silence}")
    return waiting, pods


def in_phase(
    status: JobStatus, phase: Phase, cause: Cause, pods: Cause, seen: Observation
) -> JobStatus:
    now = seen.now
    cause = Cause(cause.reason, redact(cause.message)[:MAX_MESSAGE])
    facts = [("PodsReady", pods == PODS_READY, pods)]
    facts.append(("SavesBehind", *_saves_behind(status, phase, seen)))
    ready = status.ledger.prepared or phase == "Succeeded"
    facts.append(("DataReady", ready, Cause("DataReady" if ready else "PreparingData", "")))
    for name in "Running", "Suspended", "Succeeded", "Failed":
        facts.append((name, phase == name, cause if phase == name else Cause(phase, "")))
    update = {
        "phase": phase,
        "reason": cause.reason,
        "message": cause.message,
        "conditions": [_condition(status, *fact, now) for fact in facts],
        "start_time": status.start_time or (now if phase in ("Running", "Succeeded") else None),
        "completion_time": now if phase in FINAL_PHASES else None,
    }
    idle = {} if phase == "Running" else {"nodes": 0, "tokens_per_second": None, "time_left": None}
    return status.model_copy(update=update | idle)


def _saves_behind(status: JobStatus, phase: Phase, seen: Observation) -> tuple[bool, Cause]:
    """With no supervisor to say, what was last said stands."""
    if phase != "Succeeded":
        if seen.report and (trouble := seen.report.saves_behind):
            return True, Cause(trouble.reason, trouble.message)
        for each in [] if seen.in_charge else status.conditions:
            if (each.type, each.status) == ("SavesBehind", "True"):
                return True, Cause(each.reason, each.message)
    return False, Cause("SavesKeepUp", "")


def _condition(status: JobStatus, name: str, holds: bool, cause: Cause, now: datetime) -> Condition:
    unchanged = (
        each.last_transition_time
        for each in status.conditions
        if (each.type, each.status) == (name, str(holds))
    )
    return Condition(
        type=name,
        status="True" if holds else "False",
        reason=cause.reason,
        message=redact(cause.message)[:MAX_MESSAGE],
        last_transition_time=next(unchanged, now),
    )
