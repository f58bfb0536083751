"""A job's pods and events, each boiled down to what explains the job."""

from dataclasses import dataclass
from datetime import datetime

from outlast.errors import ForbiddenError
from outlast.job_info import JobInfo
from outlast.kube import Json, Kube
from outlast_api.log_lines import readable_end
from outlast_api.schema import Record
from outlast_operator.identity import ROLE_LABEL

_EVENTS = 10


class PodInfo(Record):
    name: str
    role: str
    machine: str | None
    created: datetime
    state: str
    """Running, or what it is instead, such as Unschedulable or ImagePullBackOff."""
    message: str


class EventInfo(Record):
    time: datetime
    warning: bool
    reason: str
    message: str
    count: int


@dataclass(frozen=True)
class Overview:
    job: JobInfo
    pods: list[PodInfo] | None
    """None if the user may not list them."""
    events: list[EventInfo] | None
    """The latest few, oldest first. None if the user may not list them."""


def overview_of(kube: Kube, job: JobInfo) -> Overview:
    try:
        pods = pods_of(kube, job)
    except ForbiddenError:
        pods = None
    try:
        path = f"/api/v1/namespaces/{job.namespace}/events"
        listed = kube.get(path, fieldSelector=f"involvedObject.uid={job.uid}")["items"]
        # Times are whole seconds, and within one the server's own count gives the order.
        listed.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
        events = list(map(_event, listed[-_EVENTS:]))
    except ForbiddenError:
        events = None
    return Overview(job, pods, events)


def pods_of(kube: Kube, job: JobInfo) -> list[PodInfo]:
    """The head first."""
    listed = kube.get(f"/api/v1/namespaces/{job.namespace}/pods", labelSelector=job.pod_selector)
    return sorted(map(_pod, listed["items"]), key=lambda pod: (pod.role, len(pod.name), pod.name))


def _pod(pod: Json) -> PodInfo:
    state, message = _state(pod)
    return PodInfo(
        name=pod["metadata"]["name"],
        role=pod["metadata"]["labels"].get(ROLE_LABEL, ""),
        machine=pod["spec"].get("nodeName"),
        created=pod["metadata"]["creationTimestamp"],
        state=state,
        message=message,
    )


def _state(pod: Json) -> tuple[str, str]:
    status = pod.get("status", {})
    if "deletionTimestamp" in pod["metadata"]:
        return "Terminating", ""
    unmet = {c["type"]: c for c in status.get("conditions", []) if c["status"] != "True"}
    containers = [
        container.get("state", {}).get(state, {})
        for container in status.get("initContainerStatuses", [])
        + status.get("containerStatuses", [])
        for state in ("waiting", "terminated")
    ]
    for cause in status, unmet.get("PodScheduled", {}), *containers:
        if cause.get("reason") not in (None, "Completed"):
            return cause["reason"], readable_end(cause.get("message", ""))
    phase = status.get("phase", "Pending")
    return "NotReady" if phase == "Running" and "Ready" in unmet else phase, ""


def _event(event: Json) -> EventInfo:
    return EventInfo(
        time=event.get("lastTimestamp") or event["metadata"]["creationTimestamp"],
        warning=event.get("type") == "Warning",
        reason=event.get("reason", ""),
        message=event.get("message", ""),
        count=event.get("count") or 1,
    )
