"""What the operator sees of one job, and what the state of a pod means."""

from collections.abc import Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple, Self

from outlast_api.pod_spec import CONTAINER
from outlast_api.report import Report
from outlast_operator.identity import REVISION_LABEL, ROLE_LABEL, Identity, Json

MAX_LOG_TAIL = 600
# How long after its grace period a pod may take to go. A hung GPU driver can hold it for ever.
_KILL_TIME = timedelta(minutes=2)

# A container's reasons for waiting that time alone is unlikely to mend.
_PULL_ERRORS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_CREATE_ERRORS = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
# What a kubelet says of a container that it no longer finds, as after a reboot.
_VANISHED = {"Unknown", "ContainerStatusUnknown"}


class Cause(NamedTuple):
    reason: str
    message: str


class State(Enum):
    STARTING = auto()
    UNSCHEDULABLE = auto()
    STUCK = auto()
    READY = auto()
    LEAVING = auto()
    """Asked to stop, and perhaps still saving."""
    GONE = auto()
    """Has stopped as it was asked to."""
    STRANDED = auto()
    """On a node that does not answer, or cannot kill it. Its phase stays Running for ever."""
    DISRUPTED = auto()
    """Ended by the cluster, through no fault of the job."""
    CRASHED = auto()


ACTIVE = {State.STARTING, State.UNSCHEDULABLE, State.STUCK, State.READY}
DEAD = {State.STRANDED, State.DISRUPTED, State.CRASHED}


@dataclass(frozen=True)
class Pod:
    name: str
    role: str
    revision: str
    created: datetime
    address: str | None
    """Set while its container runs."""
    deleted: bool
    forced: bool
    """Deleted with no grace, so that only someone's finalizer still holds it."""
    state: State
    cause: Cause

    @property
    def number(self) -> int:
        """Its place among all the pods that the job has had."""
        return int(self.name.rpartition("-")[2])

    @property
    def needs_force(self) -> bool:
        """No kubelet will confirm the end of a stranded pod."""
        return self.state is State.STRANDED

    @classmethod
    def of(cls, pod: Json, lost_nodes: Set[str], now: datetime) -> Self:
        meta, status = pod["metadata"], pod.get("status", {})
        state, cause = _state(pod, lost_nodes, now)
        running = "running" in _main_state(status) and state not in DEAD
        return cls(
            name=meta["name"],
            role=meta["labels"].get(ROLE_LABEL, ""),
            revision=meta["labels"].get(REVISION_LABEL, ""),
            created=datetime.fromisoformat(meta["creationTimestamp"]),
            address=status.get("podIP") if running else None,
            deleted="deletionTimestamp" in meta,
            forced=meta.get("deletionGracePeriodSeconds") == 0,
            state=state,
            cause=Cause(cause.reason, f"pod {meta['name']} {cause.message}"),
        )


def _main_state(status: Json) -> Json:
    containers = status.get("containerStatuses", [])
    return next((each["state"] for each in containers if each["name"] == CONTAINER), {})


def _state(pod: Json, lost_nodes: Set[str], now: datetime) -> tuple[State, Cause]:
    status, node = pod.get("status", {}), pod["spec"].get("nodeName")
    conditions = {each["type"]: each for each in status.get("conditions", [])}
    # A sidecar keeps the phase at Running after the main container has exited.
    ended = status.get("phase") in ("Succeeded", "Failed") or "terminated" in _main_state(status)
    if node in lost_nodes:
        return State.STRANDED, Cause("NodeLost", f"was on {node}, which does not answer")
    if deadline := pod["metadata"].get("deletionTimestamp"):
        if now > datetime.fromisoformat(deadline) + _KILL_TIME:
            return State.STRANDED, Cause("PodStuck", f"outlived its grace period on {node}")
        return State.GONE if ended else State.LEAVING, Cause("PodStopping", "is stopping")
    if ended:
        return _ending(status, conditions.get("DisruptionTarget", {}))
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") in _PULL_ERRORS:
            # Not the kubelet's message, which changes with every try.
            return State.STUCK, Cause("ImageUnavailable", f"cannot pull {container['image']}")
        if waiting.get("reason") in _CREATE_ERRORS:
            return State.STUCK, Cause("CannotStart", f"cannot start: {waiting.get('message')}")
    if (scheduled := conditions.get("PodScheduled", {})).get("reason") == "Unschedulable":
        message = f"fits on no node: {scheduled.get('message')}"
        return State.UNSCHEDULABLE, Cause("Unschedulable", message)
    if conditions.get("Ready", {}).get("status") == "True":
        return State.READY, Cause("PodsReady", "is ready")
    return State.STARTING, Cause("PodsStarting", "is starting")


def _ending(status: Json, disruption: Json) -> tuple[State, Cause]:
    containers = status.get("initContainerStatuses", [])
    failed_init = (each["state"].get("terminated", {}) for each in containers)
    ending: Json = _main_state(status).get("terminated") or next(
        (each for each in failed_init if each.get("exitCode")), {}
    )
    if disruption.get("status") == "True":
        return State.DISRUPTED, Cause("PodDisrupted", f"was ended: {disruption.get('message')}")
    if status.get("message") or not ending:  # the kubelet refused or evicted it
        return State.CRASHED, Cause("PodFailed", f"failed: {status.get('message')}")
    if ending.get("reason") in _VANISHED:
        return State.DISRUPTED, Cause("PodDisrupted", "ended when its node restarted")
    if ending.get("reason") == "OOMKilled":
        return State.CRASHED, Cause("OutOfMemory", "ran out of memory")
    log = ending.get("message", "").strip()[-MAX_LOG_TAIL:]
    message = f"exited with code {ending['exitCode']}" + (f": {log}" if log else "")
    return State.CRASHED, Cause("PodFailed", message)


def node_is_lost(node: Json) -> bool:
    """A node that says it is not ready is still there, and Kubernetes drains it in time."""
    conditions = node.get("status", {}).get("conditions", [])
    return any(each["type"] == "Ready" and each["status"] == "Unknown" for each in conditions)


@dataclass(frozen=True)
class Refusal:
    """The API server's answer when it last would not create one of the job's objects."""

    message: str
    malformed: bool
    """The object itself is wrong. Otherwise a quota or a policy forbids it."""
    time: datetime


@dataclass(frozen=True)
class Observation:
    identity: Identity
    resource: Json
    pods: list[Pod]
    now: datetime
    report: Report | None = None
    silence: str | None = None
    """Why a running head gave no report."""
    refusal: Refusal | None = None
