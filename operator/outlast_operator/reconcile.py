"""Decides what to do about one job, from what is there now. Pure: no clock and no request."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from outlast_api.errors import InputError
from outlast_api.job import Job
from outlast_api.quantities import parse_seconds
from outlast_api.report import ClusterView, Phase
from outlast_api.status import FINAL_PHASES, JobStatus, Ledger
from outlast_operator import (
    children,
    events,
    gangs,
    job_status,
    ledger,
    lifecycle,
    parents,
    quarantine,
    roll_call,
    staffing,
)
from outlast_operator.admission import check_pods, read_job
from outlast_operator.identity import Json, selector
from outlast_operator.observation import (
    ACTIVE,
    ALIVE,
    Cause,
    Claim,
    Observation,
    Pod,
    State,
    all_stuck,
)
from outlast_operator.pod_templates import PodFactory
from outlast_operator.settings import OperatorSettings

REFUSAL_BACKOFF = timedelta(seconds=15)
DEFAULT_BACKOFF_LIMIT = 3


@dataclass(frozen=True)
class Decision:
    """The status must be stored before any pod is made or deleted.

    It holds the numbers that the new pods take, and the ending of a job whose pods go.
    """

    status: JobStatus
    events: list[Json] = field(default_factory=list)
    delete: list[Pod] = field(default_factory=list)
    create: list[Json] = field(default_factory=list)
    claim: Claim | None = None
    """For other jobs to see as a rival's."""
    expiry: datetime | None = None
    """When to delete the job itself."""


def stored_status(resource: Json) -> JobStatus:
    return JobStatus.model_validate(resource.get("status", {}))


def cluster_view(resource: Json, pods: list[Pod]) -> ClusterView:
    """What the supervisor is told."""
    nodes, status = resource["spec"]["nodes"], stored_status(resource)
    return ClusterView(
        count=nodes["count"],
        min=nodes["min"],
        lost=ledger.with_losses(status.ledger, pods).lost,
        quarantined=status.quarantined,
        places={pod.machine: list(pod.place) for pod in pods if pod.machine and pod.place},
        suspend=status.ledger.stop_asked is not None and not status.ledger.stop_waits,
    )


def reconcile(seen: Observation, settings: OperatorSettings) -> Decision:
    stored = stored_status(seen.resource)
    if "deletionTimestamp" in seen.resource["metadata"]:
        return Decision(stored, delete=_deletable(seen.pods))
    if stored.phase not in FINAL_PHASES:
        decision = _steer(seen, stored, settings)
    elif not lifecycle.wants_retry(seen.resource, stored):
        generation = {"observed_generation": seen.resource["metadata"]["generation"]}
        expiry = None if _alive(seen) else lifecycle.expiry(seen.resource, stored)
        return Decision(
            stored.model_copy(update=generation), [], _deletable(seen.pods), expiry=expiry
        )
    elif _alive(seen):  # the old head would fail the job again
        return Decision(stored, delete=_deletable(seen.pods))
    else:
        decision = _steer(seen, lifecycle.reopened(stored), settings)
    news = decision.events + events.of_change(seen, stored, decision.status)
    return replace(decision, status=job_status.paced(stored, decision.status, seen), events=news)


def _steer(seen: Observation, stored: JobStatus, settings: OperatorSettings) -> Decision:
    book = lifecycle.with_clock(stored.ledger, seen)
    book = book.model_copy(update={"retry": seen.resource["spec"].get("retry", 0)})
    status = job_status.with_progress(stored, seen.report).model_copy(
        update={
            "observed_generation": seen.resource["metadata"]["generation"],
            "selector": selector(seen.identity.labels("worker")),
            "quarantined": quarantine.in_force(stored, book, seen),
            "ledger": book,
        }
    )
    try:
        job = read_job(seen.resource)
        book = ledger.with_revision(book, seen, job, gangs.queue_labels(seen.resource), settings)
        if status.observed_generation != stored.observed_generation or book != stored.ledger:
            check_pods(PodFactory(seen.identity, job, book, status))
    except InputError as error:
        return _end(seen, status, "Failed", Cause("InvalidInput", str(error)))
    if parent := parents.awaited(seen.resource):
        outcome = parents.parent_output(seen, parent)
        if not isinstance(outcome, parents.Hold):
            status = status.model_copy(update={"parent_output": outcome})
        elif outcome.phase in FINAL_PHASES:
            return _end(seen, status, *outcome)
        elif not job.spec.suspend:
            return Decision(job_status.in_phase(status, *outcome, outcome.cause, seen))

    book = ledger.with_needs(ledger.with_edit(book, stored, seen), stored, seen, job.spec.nodes.min)
    book = staffing.with_gang(status.model_copy(update={"ledger": book}), seen, job)
    seen, book = _judged(seen, status, book)
    current = [pod for pod in seen.pods if pod.revision == book.revision]
    failed = ledger.new_failure(book, current)
    book = ledger.with_rejections(ledger.with_failures(stored, book, seen, failed), seen)
    book, notices = ledger.take_notices(ledger.with_losses(book, current), seen.report)
    quarantined = quarantine.in_force(stored, book, seen)
    stop = lifecycle.wanted_stop(job.spec, book, seen.now)
    book = lifecycle.with_stop(status.model_copy(update={"ledger": book}), seen, stop is not None)
    status = status.model_copy(update={"ledger": book, "quarantined": quarantined})

    patience = timedelta(seconds=parse_seconds(settings.start_timeout))
    if ending := _ending(seen, status, job, failed, patience):
        decision = _end(seen, status, *ending)
    elif stop and not book.stop_waits:
        decision = _stop(seen, status, *stop)
    else:
        staff = staffing.choose(seen, status, job.spec)
        decision = _carry_on(seen, status, job, staff, settings)
    news = events.of_notices(seen, book.notice_session, notices)
    return replace(decision, events=news + events.of_pods(seen, stored, current))


def _judged(seen: Observation, status: JobStatus, book: Ledger) -> tuple[Observation, Ledger]:
    """Adds to each pod's state what Kubernetes does not know."""
    seen = replace(seen, pods=[roll_call.judge_node(pod, book, seen.report) for pod in seen.pods])
    book = book.model_copy(update={"roll_call": roll_call.take(book.roll_call, seen)})
    pods = (roll_call.judge(pod, book, seen.now) for pod in seen.pods)
    pods = (gangs.judge(quarantine.judge(pod, status.quarantined), book) for pod in pods)
    return replace(seen, pods=list(pods)), book


def _ending(
    seen: Observation, status: JobStatus, job: Job, failed: Pod | None, patience: timedelta
) -> tuple[Phase, Cause] | None:
    report, limit = seen.report, job.spec.backoff_limit
    if report and report.phase in FINAL_PHASES:
        return report.phase, Cause(report.reason, report.message)
    if failed and status.ledger.stalls > (DEFAULT_BACKOFF_LIMIT if limit is None else limit):
        trains_without_it = report and report.phase == "Running" and failed.name not in report.nodes
        if not trains_without_it:
            message = f"pods failed {status.ledger.failures} times; last, {failed.cause.message}"
            return "Failed", Cause(failed.cause.reason, message)
    if status.start_time:
        return None  # its pods have worked before, so what is wrong now can be mended
    if seen.refusal and seen.refusal.malformed:
        return "Failed", Cause("InvalidInput", f"spec.pods: {seen.refusal.message}")
    for role in "head", "worker":
        pods = [p for p in seen.pods if (p.role, p.revision) == (role, status.ledger.revision)]
        if all_stuck(pods, patience, seen.now):
            return "Failed", next(pod.cause for pod in pods if pod.state is State.STUCK)
    return None


def _end(seen: Observation, status: JobStatus, phase: Phase, cause: Cause) -> Decision:
    status = job_status.in_phase(status, phase, cause, Cause(phase, ""), seen)
    book = status.ledger.model_copy(update={"stop_asked": None})
    status = status.model_copy(update={"worker_pods": 0, "ledger": book})
    return Decision(status, delete=_deletable(seen.pods))


def _stop(seen: Observation, status: JobStatus, phase: Phase, cause: Cause) -> Decision:
    """Suspended means that the job is saved and its nodes are free."""
    saving = lifecycle.is_saving(seen, status.ledger.stop_asked or seen.now)
    if phase == "Failed" and not saving:
        return _end(seen, status, phase, cause)
    if _alive(seen):
        phase, cause = status.phase, Cause("Stopping", f"saving first; {cause.message}")
    kept = [pod for pod in seen.pods if saving and pod.state in ACTIVE]
    status = job_status.in_phase(status, phase, cause, cause, seen)
    workers = sum(pod.role == "worker" for pod in kept)
    return Decision(status.model_copy(update={"worker_pods": workers}), [], _all_but(kept, seen))


def _carry_on(
    seen: Observation,
    status: JobStatus,
    job: Job,
    staff: staffing.Staff,
    settings: OperatorSettings,
) -> Decision:
    book, head, create = staff.ledger, staff.head, []
    hindrance = _hindrance(seen, book, head) if staff.vacancies or not head else None
    if staff.vacancies and _may_create(seen, book, head):
        factory = PodFactory(seen.identity, job, book, status)
        create = children.shared_objects(seen.identity, settings) + factory.pod_groups()
        for number, (role, in_gang) in enumerate(staff.vacancies, book.next_pod):
            create.append(factory.pod(role, number, in_gang))
        book = book.model_copy(update={"next_pod": book.next_pod + len(staff.vacancies)})

    status = status.model_copy(update={"ledger": book, "worker_pods": len(staff.workers)})
    pods = hindrance or staff.freed or _state_of_pods(staff, job, status)
    phase, cause = job_status.current_phase(status, seen, head, pods)
    status = job_status.in_phase(status, phase, cause, pods, seen)
    # A head whose job was resumed while it stopped does not start again.
    spent = seen.report and seen.report.phase == "Suspended"
    kept = [*(staff.workers if spent else staff.pods), *filter(None, [staff.placeholder])]
    return Decision(status, [], _all_but(kept, seen), create, staff.claim)


def _alive(seen: Observation) -> list[Pod]:
    return [pod for pod in seen.pods if pod.state in ALIVE]


def _still_saving(seen: Observation, book: Ledger, head: Pod | None) -> Pod | None:
    """A pod whose last save a new head would cut off, by claiming the output."""
    in_the_way = (p for p in _alive(seen) if p.revision != book.revision or p.role == "head")
    return None if head else next(in_the_way, None)


def _may_create(seen: Observation, book: Ledger, head: Pod | None) -> bool:
    return not (
        _still_saving(seen, book, head)
        or (book.retry_time and seen.now < book.retry_time)
        or (seen.refusal and seen.now < seen.refusal.time + REFUSAL_BACKOFF)
    )


def _hindrance(seen: Observation, book: Ledger, head: Pod | None) -> Cause | None:
    """Why pods are missing, if it is more than that they are about to be made."""
    if seen.refusal:
        return Cause("PodsRefused", seen.refusal.message)
    if pod := _still_saving(seen, book, head):
        stopping = Cause("PodStopping", f"waiting for pod {pod.name} to save and stop")
        return pod.cause if pod.cause.reason == "Preempted" else stopping
    if book.retry_time and seen.now < book.retry_time:
        return Cause("PodFailed", book.last_failure)
    return None


def _state_of_pods(staff: staffing.Staff, job: Job, status: JobStatus) -> Cause:
    for state in State.STUCK, State.UNSCHEDULABLE, State.QUEUED, State.STARTING:
        if alike := [pod for pod in staff.pods if pod.state is state]:
            reason, message = alike[0].cause
            return Cause(reason, message + (f" (and {len(alike) - 1} more)" if alike[1:] else ""))
    if not staffing.may_have_workers(job.spec, status) and staff.head:
        return Cause("PodsStarting", "workers are made once the data is ready")
    complete = staff.head and len(staff.workers) >= job.spec.nodes.count + job.spec.nodes.spares
    return job_status.PODS_READY if complete else Cause("PodsStarting", "making pods")


def _all_but(kept: list[Pod], seen: Observation) -> list[Pod]:
    names = {pod.name for pod in kept}
    return _deletable([pod for pod in seen.pods if pod.name not in names])


def _deletable(pods: list[Pod]) -> list[Pod]:
    return [pod for pod in pods if not (pod.forced if pod.grace_seconds == 0 else pod.deleted)]
