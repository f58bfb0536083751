"""What the operator sees of one job, and what the state of a pod means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple, Self

from outlast_api.log_lines import readable_end
from outlast_api.model_spec import JobReference
from outlast_api.pod_spec import CONTAINER
from outlast_api.report import ENDED, Report
from outlast_operator.identity import (
    AVOIDS_ANNOTATION,
    GANG_LABEL,
    REVISION_LABEL,
    ROLE_LABEL,
    Identity,
    Json,
)
from outlast_operator.nodes import Node

KUEUE = "kueue.x-k8s.io"
MAX_LOG_TAIL = 600
# How long after its grace period a pod may take to go. A hung GPU driver can hold it for ever.
_KILL_TIME = timedelta(minutes=2)

# A container's reasons for waiting that time alone is unlikely to mend.
_PULL_ERRORS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_CREATE_ERRORS = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
# What a kubelet says of a container that it no longer finds, as after a reboot.
_VANISHED = {"Unknown", "ContainerStatusUnknown"}
# A kubelet's reasons for ending a pod because the node is going, or is needed for another.
_NODE_FAULTS = {"NodeShutdown", "Shutdown", "Terminated", "Preempting"}
# How its message begins when it will not start a pod, as when a device plugin is not up yet.
_REJECTIONS = ("Pod was rejected", "The node had condition")


class Cause(NamedTuple):
    reason: str
    message: str


class State(Enum):
    QUEUED = auto()
    """Kueue has not admitted it."""
    STARTING = auto()
    UNSCHEDULABLE = auto()
    STUCK = auto()
    READY = auto()
    DISPLACED = auto()
    """Must make way for a pod on another node, and has yet to be asked to."""
    LEAVING = auto()
    """Asked to stop, and perhaps still saving."""
    GONE = auto()
    """Has stopped as it was asked to."""
    STRANDED = auto()
    """On a node that does not answer, or cannot kill it. Its phase stays Running for ever."""
    SILENT = auto()
    """Runs as far as Kubernetes knows, but is frozen or cut off from the head."""
    DISRUPTED = auto()
    """Ended by the cluster, through no fault of the job."""
    CRASHED = auto()


ACTIVE = {State.QUEUED, State.STARTING, State.UNSCHEDULABLE, State.STUCK, State.READY}
ALIVE = ACTIVE | {State.DISPLACED, State.LEAVING}
DEAD = {State.STRANDED, State.SILENT, State.DISRUPTED, State.CRASHED}
# No kubelet will confirm the end of a stranded pod, and a silent one has no one to save for.
_GRACE_SECONDS = {State.STRANDED: 0, State.SILENT: 2}


@dataclass(frozen=True)
class Pod:
    name: str
    role: str
    revision: str
    gang: str
    created: datetime
    changed: datetime
    """When it last got a node, started, or the like."""
    machine: str | None
    place: tuple[str, ...]
    avoids: frozenset[str]
    """The machines that were quarantined when it was made."""
    address: str | None
    """Set while its container runs."""
    deleted: datetime | None
    """The end of its grace period."""
    forced: bool
    """Deleted with no grace, so that only someone's finalizer still holds it."""
    out_of_touch: bool
    """Its kubelet does not answer, so its state is the last that was known."""
    state: State
    cause: Cause

    @property
    def number(self) -> int:
        """Its place among all the pods that the job has had."""
        return int(self.name.rpartition("-")[2])

    @property
    def grace_seconds(self) -> int | None:
        """What to delete it with. None is its own grace period."""
        return _GRACE_SECONDS.get(self.state)

    def has_been(self, state: State, duration: timedelta, now: datetime) -> bool:
        return self.state is state and now >= self.changed + duration

    def judged(self, state: State, cause: Cause) -> Self:
        message = f"pod {self.name} {cause.message}"
        return replace(self, state=state, cause=Cause(cause.reason, message))

    @classmethod
    def of(cls, pod: Json, nodes: Mapping[str, Node], now: datetime) -> Self:
        meta, status = pod["metadata"], pod.get("status", {})
        machine = pod["spec"].get("nodeName")
        node = nodes.get(machine, Node())
        state, cause = _state(pod, now)
        if node.lost and not (state in ACTIVE and "running" in _main_state(status)):
            state, cause = State.STRANDED, lost_with(machine)
        if (state in ACTIVE or state is State.CRASHED) and (taint := node.notice_for(pod)):
            state = State.DISPLACED if state in ACTIVE else State.DISRUPTED
            cause = Cause("NodeTerminating", f"leaves {machine}, which has the taint {taint}")
        running = "running" in _main_state(status) and state not in DEAD
        times = [meta["creationTimestamp"]]
        times += filter(None, (c.get("lastTransitionTime") for c in status.get("conditions", [])))
        deadline = meta.get("deletionTimestamp")
        return cls(
            name=meta["name"],
            role=meta["labels"].get(ROLE_LABEL, ""),
            revision=meta["labels"].get(REVISION_LABEL, ""),
            gang=meta["labels"].get(GANG_LABEL, ""),
            created=datetime.fromisoformat(meta["creationTimestamp"]),
            changed=max(map(datetime.fromisoformat, times)),
            machine=machine,
            place=node.place,
            avoids=frozenset(meta.get("annotations", {}).get(AVOIDS_ANNOTATION, "").split()),
            address=status.get("podIP") if running else None,
            deleted=datetime.fromisoformat(deadline) if deadline else None,
            forced=meta.get("deletionGracePeriodSeconds") == 0,
            out_of_touch=node.lost,
            state=state,
            cause=cause,
        ).judged(state, cause)


def lost_with(machine: str | None) -> Cause:
    return Cause("NodeLost", f"was on {machine}, which does not answer")


def _main_state(status: Json) -> Json:
    containers = status.get("containerStatuses", [])
    return next((each["state"] for each in containers if each["name"] == CONTAINER), {})


def _state(pod: Json, now: datetime) -> tuple[State, Cause]:
    status, machine = pod.get("status", {}), pod["spec"].get("nodeName")
    conditions = {each["type"]: each for each in status.get("conditions", [])}
    # A sidecar keeps the phase at Running after the main container has exited.
    ended = status.get("phase") in ("Succeeded", "Failed") or "terminated" in _main_state(status)
    if deadline := pod["metadata"].get("deletionTimestamp"):
        if now > datetime.fromisoformat(deadline) + _KILL_TIME:
            return State.STRANDED, Cause("PodStuck", f"outlived its grace period on {machine}")
        return State.GONE if ended else State.LEAVING, _why_stopping(conditions)
    if ended:
        return _ending(status, conditions.get("DisruptionTarget", {}))
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") in _PULL_ERRORS:
            # Not the kubelet's message, which changes with every try.
            return State.STUCK, Cause("ImageUnavailable", f"cannot pull {container['image']}")
        if waiting.get("reason") in _CREATE_ERRORS:
            return State.STUCK, Cause("CannotStart", f"cannot start: {waiting.get('message')}")
    if {"name": f"{KUEUE}/admission"} in pod["spec"].get("schedulingGates", []):
        queue = pod["metadata"]["labels"].get(f"{KUEUE}/queue-name")
        message = f"waits in Kueue's queue {queue}; `kubectl describe workloads` says why"
        return State.QUEUED, Cause("Queued", message)
    if (scheduled := conditions.get("PodScheduled", {})).get("reason") == "Unschedulable":
        message = f"fits on no node: {scheduled.get('message')}"
        return State.UNSCHEDULABLE, Cause("Unschedulable", message)
    if conditions.get("Ready", {}).get("status") == "True":
        return State.READY, Cause("PodsReady", "is ready")
    return State.STARTING, Cause("PodsStarting", "is starting")


def _why_stopping(conditions: Json) -> Cause:
    if evicted := conditions.get("TerminationTarget"):  # which only Kueue sets
        return Cause("Preempted", f"saves and stops for Kueue: {evicted.get('message')}")
    return Cause("PodStopping", "is stopping")


def _ending(status: Json, disruption: Json) -> tuple[State, Cause]:
    containers = status.get("initContainerStatuses", [])
    failed_init = (each["state"].get("terminated", {}) for each in containers)
    ending: Json = _main_state(status).get("terminated") or next(
        (each for each in failed_init if each.get("exitCode")), {}
    )
    if disruption.get("status") == "True":
        return State.DISRUPTED, Cause("PodDisrupted", f"was ended: {disruption.get('message')}")
    if status.get("message", "").startswith(_REJECTIONS):
        return State.DISRUPTED, Cause("PodRejected", f"was not started: {status['message']}")
    if status.get("reason") in _NODE_FAULTS:
        return State.DISRUPTED, Cause("PodDisrupted", f"was ended: {status.get('message')}")
    if status.get("message") or not ending:  # as when it has outgrown its own storage limit
        return State.CRASHED, Cause("PodFailed", f"failed: {status.get('message')}")
    if ending.get("reason") in _VANISHED:
        return State.DISRUPTED, Cause("PodDisrupted", "ended when its node restarted")
    if ending.get("reason") == "OOMKilled":
        return State.CRASHED, Cause("OutOfMemory", "ran out of memory")
    log = readable_end(ending.get("message", "")).strip()[-MAX_LOG_TAIL:]
    message = f"exited with code {ending['exitCode']}" + (f": {log}" if log else "")
    return State.CRASHED, Cause("PodFailed", message)


def all_stuck(pods: list[Pod], duration: timedelta, now: datetime) -> bool:
    """Whether some have Nodes, and none of those can start."""
    placed = [pod for pod in pods if pod.machine and pod.state in ACTIVE]
    return bool(placed) and all(pod.has_been(State.STUCK, duration, now) for pod in placed)


@dataclass(frozen=True)
class Refusal:
    """The API server's answer when it last would not create one of the job's objects."""

    message: str
    malformed: bool
    """The object itself is wrong. Otherwise a quota or a policy forbids it."""
    time: datetime


class Claim(NamedTuple):
    """Of a job that holds some nodes and cannot get the rest. Amounts are GPUs, or CPU pods."""

    precedence: tuple[int, bool, str, str]
    on_gpus: bool
    holds: int
    lacks: int


@dataclass(frozen=True)
class Observation:
    identity: Identity
    resource: Json
    pods: list[Pod]
    nodes: Mapping[str, Node]
    now: datetime
    report: Report | None = None
    silence: str | None = None
    """Why a running head gave no report."""
    refusal: Refusal | None = None
    ancestors: Mapping[JobReference, Json] = field(default_factory=dict)
    """The job that this one waits for, the one that that waits for, and so on, if they exist."""
    rivals: Sequence[Claim] = ()
    written: datetime | None = None
    """When this operator last stored the status."""

    @property
    def in_charge(self) -> Report | None:
        """The report, if its supervisor has taken the job over and admits workers."""
        report = self.report
        at_work = report and report.reason != "PreparingData" and report.phase not in ENDED
        return report if at_work else None
