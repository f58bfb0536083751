"""Decides what to do about one job, from what is there now. Pure: no clock and no request."""

from dataclasses import dataclass, field, replace
from datetime import timedelta

from outlast_api.errors import InputError
from outlast_api.job import Job, JobSpec
from outlast_api.quantities import parse_seconds
from outlast_api.report import ClusterView, Phase
from outlast_api.status import FINAL_PHASES, JobStatus, Ledger
from outlast_operator import children, job_status, ledger, parents, quarantine, roll_call, shortage
from outlast_operator.admission import check_pods, read_job
from outlast_operator.identity import Json, Role, selector
from outlast_operator.observation import ACTIVE, ALIVE, DEAD, Cause, Observation, Pod, State
from outlast_operator.pod_templates import PodFactory
from outlast_operator.settings import OperatorSettings

REFUSAL_BACKOFF = timedelta(seconds=15)
# Two long steps and a start, after which a pod is asked to leave even if it still trains.
SHRINK_PATIENCE = timedelta(minutes=3)


@dataclass(frozen=True)
class Decision:
    """The status must be stored before any pod is made or deleted.

    It holds the numbers that the new pods take, and the ending of a job whose pods go.
    """

    status: JobStatus
    events: list[Json] = field(default_factory=list)
    delete: list[Pod] = field(default_factory=list)
    create: list[Json] = field(default_factory=list)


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
    )


def reconcile(seen: Observation, settings: OperatorSettings) -> Decision:
    stored = stored_status(seen.resource)
    if stored.phase in FINAL_PHASES or "deletionTimestamp" in seen.resource["metadata"]:
        return Decision(stored, delete=_deletable(seen.pods))
    status = job_status.with_progress(stored, seen.report).model_copy(
        update={
            "observed_generation": seen.resource["metadata"]["generation"],
            "selector": selector(seen.identity.labels("worker")),
            "quarantined": quarantine.in_force(stored, stored.ledger, seen),
        }
    )
    try:
        job = read_job(seen.resource)
        book = ledger.with_revision(stored.ledger, seen, job, settings)
        check_pods(PodFactory(seen.identity, job, book, status))
    except InputError as error:
        return _end(seen, status, "Failed", Cause("InvalidInput", str(error)), [])
    if parent := parents.awaited(seen.resource):
        outcome = parents.parent_output(seen, parent)
        if isinstance(outcome, parents.Hold):
            return _hold(seen, status, *outcome)
        status = status.model_copy(update={"parent_output": outcome})

    seen = replace(seen, pods=[roll_call.judge_node(pod, book, seen.report) for pod in seen.pods])
    book = book.model_copy(update={"roll_call": roll_call.take(book.roll_call, seen)})
    judged = (roll_call.judge(pod, book, seen.now) for pod in seen.pods)
    seen = replace(seen, pods=[quarantine.judge(pod, status.quarantined) for pod in judged])
    current = [pod for pod in seen.pods if pod.revision == book.revision]
    failed = ledger.new_failure(book, current)
    book = ledger.with_rejections(ledger.with_failures(stored, book, seen, failed), seen)
    book = ledger.with_losses(book, current)
    book, events = _events(seen, stored, book, current)
    quarantined = quarantine.in_force(stored, book, seen)
    status = status.model_copy(update={"ledger": book, "quarantined": quarantined})
    if ending := _ending(seen, status, current, failed, settings):
        return _end(seen, status, *ending, events)
    return _carry_on(seen, status, job, events, settings)


def _hold(seen: Observation, status: JobStatus, phase: Phase, cause: Cause) -> Decision:
    if phase in FINAL_PHASES:
        return _end(seen, status, phase, cause, [])
    warning = cause.reason == "ParentMissing"
    event = children.event(seen.identity, seen.now, cause.reason, *cause, warning)
    events = [event] if cause.reason != status.reason else []
    return Decision(job_status.in_phase(status, phase, cause, cause, seen), events)


def _events(
    seen: Observation, stored: JobStatus, book: Ledger, pods: list[Pod]
) -> tuple[Ledger, list[Json]]:
    book, notices = ledger.take_notices(book, seen.report)
    occasions = [
        (f"{book.notice_session}/{each.number}", each.reason, each.message, each.warning)
        for each in notices
    ]
    for pod in pods:
        if pod.state in DEAD and pod.name not in stored.ledger.lost:
            occasions.append((pod.name, *pod.cause, True))
        elif pod.state is State.DISPLACED and pod.machine:
            occasions.append((f"{pod.name}/displaced", *pod.cause, False))
    return book, [children.event(seen.identity, seen.now, *each) for each in occasions]


def _ending(
    seen: Observation,
    status: JobStatus,
    pods: list[Pod],
    failed: Pod | None,
    settings: OperatorSettings,
) -> tuple[Phase, Cause] | None:
    report = seen.report
    if report and report.phase in FINAL_PHASES:
        return report.phase, Cause(report.reason, report.message)
    if failed and status.ledger.stalls >= ledger.MAX_FAILURES:
        trains_without_it = report and report.phase == "Running" and failed.name not in report.nodes
        if not trains_without_it:
            message = f"pods failed {status.ledger.failures} times; last, {failed.cause.message}"
            return "Failed", Cause(failed.cause.reason, message)
    if status.start_time:
        return None  # its pods have worked before, so what is wrong now can be mended
    if seen.refusal and seen.refusal.malformed:
        return "Failed", Cause("InvalidInput", f"spec.pods: {seen.refusal.message}")
    deadline = seen.now - timedelta(seconds=parse_seconds(settings.start_timeout))
    for pod in pods:
        if pod.role == "head" and pod.state is State.STUCK and pod.created <= deadline:
            return "Failed", pod.cause
    return None


def _end(
    seen: Observation, status: JobStatus, phase: Phase, cause: Cause, events: list[Json]
) -> Decision:
    status = job_status.in_phase(status, phase, cause, Cause(phase, ""), seen)
    last = children.event(seen.identity, seen.now, "end", phase, cause.message, phase == "Failed")
    status = status.model_copy(update={"worker_pods": 0})
    return Decision(status, [*events, last], _deletable(seen.pods))


def _carry_on(
    seen: Observation,
    status: JobStatus,
    job: Job,
    events: list[Json],
    settings: OperatorSettings,
) -> Decision:
    nodes = job.spec.nodes
    head = next(iter(_best_first(seen, status.ledger, "head")), None)
    book, workers, wanted = _workers_to_keep(seen, status, job.spec)
    kept = [head, *workers] if head else workers
    missing: list[Role] = [] if head else ["head"]
    missing += ["worker"] * (wanted - len(workers))

    hindrance = _hindrance(seen, book, head) if missing else None
    create = []
    if missing and _may_create(seen, book, head):
        factory = PodFactory(seen.identity, job, book, status)
        create = children.shared_objects(seen.identity, settings)
        create += [factory.pod(role, number) for number, role in enumerate(missing, book.next_pod)]
        book = book.model_copy(update={"next_pod": book.next_pod + len(missing)})

    freed = shortage.why_freed(book.shortage, nodes)
    if freed and status.ledger.shortage != book.shortage:
        events = [*events, children.event(seen.identity, seen.now, freed.message, *freed, True)]
    pods = hindrance or freed or _state_of_pods(kept, missing)
    phase, cause = job_status.current_phase(status, seen, head, pods)
    status = job_status.in_phase(status, phase, cause, pods, seen)
    status = status.model_copy(update={"ledger": book, "worker_pods": len(workers)})
    names = {pod.name for pod in kept}
    delete = _deletable([pod for pod in seen.pods if pod.name not in names])
    return Decision(status, events, delete, create)


def _workers_to_keep(
    seen: Observation, status: JobStatus, spec: JobSpec
) -> tuple[Ledger, list[Pod], int]:
    """Also gives the number that the job is to have."""
    nodes, workers = spec.nodes, _best_first(seen, status.ledger, "worker")
    short = shortage.follow(status, seen, nodes, workers)
    # Workers ask for memory by the model's size, which for given weights only the head can read.
    sized = spec.model.is_new or status.parameters
    wanted = 0 if shortage.why_freed(short, nodes) or not sized else nodes.count + nodes.spares
    # The supervisor picks the nodes that stay. To pick for it might make it shrink twice.
    busy = [pod for pod in workers[wanted:] if _may_train(seen, pod)]
    since = (status.ledger.surplus_since or seen.now) if busy else None
    awaited = busy if since and seen.now < since + SHRINK_PATIENCE else []
    book = status.ledger.model_copy(update={"shortage": short, "surplus_since": since})
    return book, workers[:wanted] + awaited, wanted


def _may_train(seen: Observation, pod: Pod) -> bool:
    """Between two attempts, any pod that the supervisor hears may be in the next."""
    report = seen.report
    if report is None:
        return False
    between = report.phase == "Running" and not report.nodes
    return pod.name in (report.connected if between else report.nodes)


def _best_first(seen: Observation, book: Ledger, role: Role) -> list[Pod]:
    """The active pods of a role, with those last that a smaller job should give up."""
    training = set(seen.report.nodes if seen.report else [])
    connected = set(seen.report.connected if seen.report else [])

    def rank(pod: Pod) -> tuple[int, ...]:
        unready = pod.state is not State.READY
        return pod.name not in training, pod.name not in connected, unready, pod.number

    alike = (pod for pod in seen.pods if (pod.role, pod.revision) == (role, book.revision))
    return sorted((pod for pod in alike if pod.state in ACTIVE), key=rank)


def _still_saving(seen: Observation, book: Ledger, head: Pod | None) -> Pod | None:
    """A pod whose last save a new head would cut off, by claiming the output."""
    alive = (pod for pod in seen.pods if pod.state in ALIVE)
    in_the_way = (pod for pod in alive if pod.revision != book.revision or pod.role == "head")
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
        return Cause("PodStopping", f"waiting for pod {pod.name} to save and stop")
    if book.retry_time and seen.now < book.retry_time:
        return Cause("PodFailed", book.last_failure)
    return None


def _state_of_pods(pods: list[Pod], missing: list[Role]) -> Cause:
    for state in State.STUCK, State.UNSCHEDULABLE, State.STARTING:
        if alike := [pod for pod in pods if pod.state is state]:
            reason, message = alike[0].cause
            return Cause(reason, message + (f" (and {len(alike) - 1} more)" if alike[1:] else ""))
    return Cause("PodsStarting", "making pods") if missing else job_status.PODS_READY


def _deletable(pods: list[Pod]) -> list[Pod]:
    return [pod for pod in pods if not (pod.forced if pod.grace_seconds == 0 else pod.deleted)]
