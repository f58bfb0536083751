"""The pods that Kueue, Volcano or coscheduling admit all at once.

Under Kueue the gang is the head and the fewest workers that can train. Its size is fixed, so each
further worker is a workload of its own. Under the other two, every worker is in one PodGroup.
"""

from datetime import timedelta
from typing import Literal

from outlast_api.job import Job
from outlast_api.status import Gang, JobStatus, Ledger
from outlast_operator.identity import GANG_LABEL, Identity, Json, Role
from outlast_operator.observation import ACTIVE, ALIVE, KUEUE, Cause, Observation, Pod, State

Scheduler = Literal["kueue", "volcano", "coscheduling"]

QUEUE_LABEL = f"{KUEUE}/queue-name"
# A pod that joins an admitted gang is let through long before this.
_ADMISSION_TIME = timedelta(seconds=30)
_POD_GROUP_VERSIONS = {
    "volcano": "scheduling.volcano.sh/v1beta1",
    "coscheduling": "scheduling.x-k8s.io/v1alpha1",
}


def queue_labels(resource: Json) -> dict[str, str]:
    """The job's labels that put its pods in a queue of Kueue's. Empty if it names none."""
    labels = resource["metadata"].get("labels", {})
    names = (QUEUE_LABEL, f"{KUEUE}/priority-class") if labels.get(QUEUE_LABEL) else ()
    return {name: labels[name] for name in names if name in labels}


def scheduler(job: Job, ledger: Ledger) -> Scheduler | None:
    if ledger.queue:
        return "kueue"
    gang = job.spec.pods.gang or ledger.defaults.gang
    return None if gang == "none" else gang


def follow(status: JobStatus, seen: Observation, count: int, needed: int) -> Gang:
    """The gang stays while it can, since a new one starts at the back of the queue."""
    ledger, gang = status.ledger, status.ledger.gang
    if gang and gang.size <= count:
        listed = members(seen.pods, gang)
        admitted = any(pod.machine for pod in listed)
        too_small = gang.size < needed and not status.start_time
        fits = not too_small if admitted else gang.size == needed
        # Kueue's Workload goes with its last pod, and its name may be taken for a while yet.
        if fits and (not ledger.queue or (listed and not _any_lingers(listed, seen))):
            return gang
    return Gang(name=f"{seen.identity.stem}-gang-{ledger.next_pod}", size=needed, count=count)


def _any_lingers(pods: list[Pod], seen: Observation) -> bool:
    """A pod that someone's finalizer holds keeps its place, so that it cannot be replaced."""
    return any(p.forced and p.deleted and seen.now >= p.deleted + _ADMISSION_TIME for p in pods)


def members(pods: list[Pod], gang: Gang, role: Role | None = None) -> list[Pod]:
    return [pod for pod in pods if pod.gang == gang.name and role in (None, pod.role)]


def judge(pod: Pod, ledger: Ledger) -> Pod:
    """A pod cannot join a gang, or change to another."""
    belongs = pod.gang or (ledger.queue and pod.role == "head")
    if belongs and pod.gang != (ledger.gang.name if ledger.gang else "") and pod.state in ACTIVE:
        return pod.judged(State.DISPLACED, Cause("GangChanged", "is made again, for its new gang"))
    return pod


def is_admitted(head: Pod | None) -> bool:
    return head is not None and head.state is not State.QUEUED


def is_back_in_queue(head: Pod | None, workers: list[Pod], seen: Observation) -> bool:
    """`workers` are the gang's."""
    waits = head and head.has_been(State.QUEUED, _ADMISSION_TIME, seen.now)
    return bool(waits) and not any(pod.machine for pod in workers)


def placeholder(pods: list[Pod], gang: Gang) -> Pod | None:
    """A dead pod that must stay until another has been replaced, or the gang would be empty."""
    listed = members(pods, gang)
    if any(pod.state in ALIVE for pod in listed):
        return None
    return min(listed, key=lambda pod: (pod.role != "head", pod.number), default=None)


def marks(kind: Scheduler | None, ledger: Ledger, role: Role, member: bool) -> Json:
    """What tells the scheduler about a pod."""
    gang = ledger.gang if member else None
    labels, annotations = {GANG_LABEL: gang.name} if gang else {}, {}
    if kind == "kueue":
        labels |= ledger.queue | {f"{KUEUE}/managed": "true"}
        # Otherwise Kueue adds a finalizer, by which a lost node's pod would keep its place.
        annotations[f"{KUEUE}/pod-suspending-parent"] = "outlast"
    if gang and kind == "kueue":
        labels[f"{KUEUE}/pod-group-name"] = gang.name
        annotations |= {
            f"{KUEUE}/pod-group-total-count": str(gang.size + 1),
            # A pod that has saved exits with 0, which must not give up its share of the quota.
            f"{KUEUE}/pod-group-serving": "true",
            # Kueue's own hash covers the affinity, which changes with each quarantine.
            f"{KUEUE}/role-hash": role,
        }
    elif gang and kind == "volcano":
        annotations["scheduling.k8s.io/group-name"] = gang.name
    elif gang:
        labels["scheduling.x-k8s.io/pod-group"] = gang.name
    return {"metadata": {"labels": labels, "annotations": annotations}}


def default_scheduler_name(kind: Scheduler | None) -> Json:
    """As each one's own chart installs it."""
    names = {"volcano": "volcano", "coscheduling": "scheduler-plugins-scheduler"}
    return {"spec": {"schedulerName": names[kind]}} if kind in names else {}


def pod_group(kind: Scheduler, gang: Gang, identity: Identity, worker: Json) -> Json:
    spec = {"minMember": gang.size}
    if kind == "volcano":
        queue = worker["metadata"]["annotations"].get("scheduling.volcano.sh/queue-name")
        given = {"queue": queue, "priorityClassName": worker["spec"].get("priorityClassName")}
        spec |= {name: value for name, value in given.items() if value}
    return {
        "apiVersion": _POD_GROUP_VERSIONS[kind],
        "kind": "PodGroup",
        "metadata": identity.child_metadata(gang.name),
        "spec": spec,
    }
