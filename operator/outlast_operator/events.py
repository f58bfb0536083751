"""The Kubernetes events that a pass over a job gives."""

from outlast_api.redaction import redact
from outlast_api.report import Notice
from outlast_api.status import JobStatus
from outlast_operator.identity import Json, digest
from outlast_operator.observation import DEAD, Cause, Observation, Pod, State

MAX_MESSAGE = 1024

# Reasons for which pods are not ready that deserve an event, and whether it is a warning.
_HINDRANCES = {
    "Unschedulable": True,
    "ImageUnavailable": True,
    "CannotStart": True,
    "PodsRefused": True,
    "NodesFreed": True,
    "ParentMissing": True,
    "Preempted": True,
    "WaitingForParent": False,
    "GaveWay": False,
    "Queued": False,
    "Suspended": False,
}


def event(seen: Observation, occasion: str, cause: Cause, warning: bool) -> Json:
    """The name follows from `occasion`, so Kubernetes refuses a second event for the same one."""
    identity, time = seen.identity, seen.now.isoformat(timespec="seconds")
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "name": f"{identity.stem}.{digest(occasion)}",
            "namespace": identity.namespace,
        },
        "involvedObject": identity.reference | {"namespace": identity.namespace},
        "type": "Warning" if warning else "Normal",
        "reason": cause.reason,
        "message": redact(cause.message)[:MAX_MESSAGE],
        "source": {"component": "outlast-operator"},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }


def of_notices(seen: Observation, session: str, notices: list[Notice]) -> list[Json]:
    return [
        event(seen, f"{session}/{each.number}", Cause(each.reason, each.message), each.warning)
        for each in notices
    ]


def of_pods(seen: Observation, stored: JobStatus, pods: list[Pod]) -> list[Json]:
    events = []
    for pod in pods:
        if pod.state in DEAD and pod.name not in stored.ledger.lost:
            events.append(event(seen, pod.name, pod.cause, True))
        elif pod.state is State.DISPLACED and pod.machine:
            events.append(event(seen, f"{pod.name}/displaced", pod.cause, False))
    return events


def of_change(seen: Observation, stored: JobStatus, status: JobStatus) -> list[Json]:
    """For what the status newly says. Pods that keep meeting one hindrance give one event."""
    book, events = status.ledger, []
    if stored.phase in ("Suspended", "Failed") and status.phase != stored.phase:
        reason = "Resumed" if stored.phase == "Suspended" else "Retried"
        cause = Cause(reason, f"goes on; it had saved step {status.checkpoint_step or 0}")
        events.append(event(seen, f"{reason}/{status.observed_generation}", cause, False))
    if status.phase in ("Succeeded", "Failed"):
        cause = Cause(status.phase, status.message)
        return [event(seen, f"end/{book.retry}", cause, status.phase == "Failed")]
    before, now = _why_unready(stored), _why_unready(status)
    if now.reason != before.reason and now.reason in _HINDRANCES:
        rounds = book.shortage.rounds if book.shortage else 0
        occasion = f"{now.reason}/{status.observed_generation}/{status.attempt}"
        occasion += f"/{rounds}/{book.turns_given}"
        events.append(event(seen, occasion, now, _HINDRANCES[now.reason]))
    return events


def _why_unready(status: JobStatus) -> Cause:
    ready = (each for each in status.conditions if each.type == "PodsReady")
    return next((Cause(each.reason, each.message) for each in ready), Cause("", ""))
