"""Keeps the part of a job's status that is the operator's own memory."""

from datetime import timedelta

from outlast_api.job import Job
from outlast_api.redaction import redact
from outlast_api.report import Notice, Quarantine, Report
from outlast_api.status import JobStatus, Ledger
from outlast_operator.identity import digest
from outlast_operator.observation import ACTIVE, DEAD, Observation, Pod, State
from outlast_operator.pod_templates import OPERATOR_FIELDS
from outlast_operator.settings import OperatorSettings

MAX_BACKOFF_SECONDS = 300
MAX_LOST = 128
REJECTION_PAUSE = timedelta(seconds=15)
# Short, because the job may have no other Node to turn to.
AVOIDANCE = timedelta(minutes=10)

FORGIVEN = {"failures": 0, "stalls": 0}


def with_revision(
    ledger: Ledger, seen: Observation, job: Job, queue: dict[str, str], settings: OperatorSettings
) -> Ledger:
    """A job keeps the chart's defaults until its own spec changes in what its pods are given."""
    # Without defaults, so that a field added by a newer operator restarts nothing.
    spec = job.spec.model_dump(exclude={"nodes", *OPERATOR_FIELDS}, exclude_defaults=True)
    nodes = job.spec.nodes.model_dump(exclude={"count", "min", "spares"}, exclude_defaults=True)
    of_spec = digest([spec, nodes, seen.identity.token])
    revision = f"{of_spec}-{digest(queue)}" if queue else of_spec
    if revision == ledger.revision:
        return ledger
    defaults = ledger.defaults if ledger.revision.startswith(of_spec) else settings.pods
    fresh = {"revision": revision, "defaults": defaults, "retry_time": None}
    placement = {"queue": queue, "gang": None, "nodes_needed": 0}
    return ledger.model_copy(update=fresh | placement | FORGIVEN)


def with_edit(ledger: Ledger, stored: JobStatus, seen: Observation) -> Ledger:
    """The API server has judged an edit by the stored step, and the job goes on until it stops."""
    step = ledger.edited_at_step
    heads = {pod.revision for pod in seen.pods if pod.role == "head"}
    if ledger.revision != stored.ledger.revision:
        step = step or stored.step or None
    elif seen.in_charge and heads == {ledger.revision}:
        step = None
    return ledger.model_copy(update={"edited_at_step": step})


def with_needs(ledger: Ledger, stored: JobStatus, seen: Observation, minimum: int) -> Ledger:
    """What only a head can find out, and must not be forgotten between two heads."""
    needed = ledger.nodes_needed
    if seen.report and (reported := seen.report.nodes_needed):
        needed = reported if reported > minimum else 0
    return ledger.model_copy(
        update={
            "prepared": bool(ledger.prepared or stored.start_time or seen.in_charge),
            "nodes_needed": needed,
        }
    )


def with_losses(ledger: Ledger, pods: list[Pod]) -> Ledger:
    dead = [pod.name for pod in pods if pod.state in DEAD and pod.name not in ledger.lost]
    # A pod that is still listed must stay, or the next pass would add it again.
    listed = {pod.name for pod in pods}
    lost = ledger.lost + dead
    kept = [name for name in lost[:-MAX_LOST] if name in listed] + lost[-MAX_LOST:]
    return ledger.model_copy(update={"lost": kept})


def new_failure(ledger: Ledger, pods: list[Pod]) -> Pod | None:
    """Pods that existed at the last failure belong to its round, so 64 of them count as one."""
    crashed = (pod for pod in pods if pod.state is State.CRASHED)
    return next((pod for pod in crashed if pod.number >= ledger.failures_from), None)


def with_failures(
    stored: JobStatus, ledger: Ledger, seen: Observation, failed: Pod | None
) -> Ledger:
    saved = seen.report.checkpoint_step if seen.report else None
    if (saved or 0) > (stored.checkpoint_step or 0):
        ledger = ledger.model_copy(update=FORGIVEN)
    if seen.report and (pairs := seen.report.reference_pairs) > ledger.reference_pairs:
        ledger = ledger.model_copy(update=FORGIVEN | {"reference_pairs": pairs})
    if failed is None:
        return ledger
    backoff = min(2 ** (ledger.failures + 1) - 2, MAX_BACKOFF_SECONDS)
    counted: dict[str, object] = {
        "failures": ledger.failures + 1,
        # Pods that are killed now and then do not end a job that gets on in between.
        "stalls": 1 if stored.step > ledger.failure_step else ledger.stalls + 1,
        "failure_step": max(stored.step, ledger.failure_step),
        "failures_from": ledger.next_pod,
        "last_failure": redact(failed.cause.message),
        "failure_machine": failed.machine,
        "retry_time": seen.now + timedelta(seconds=backoff),
    }
    if failed.machine and _is_its_nodes_fault(failed, stored.ledger, seen):
        until = int((seen.now + AVOIDANCE).timestamp())
        bad = Quarantine(machine=failed.machine, why="workers keep exiting there", until=until)
        others = [each for each in ledger.avoided if each.until > seen.now.timestamp()]
        counted |= {"stalls": ledger.stalls, "avoided": [*others, bad]}
    return ledger.model_copy(update=counted)


def _is_its_nodes_fault(failed: Pod, before: Ledger, seen: Observation) -> bool:
    """The head knows nothing of a pod that it never heard, so it cannot quarantine its Node."""
    machines = {pod.machine for pod in seen.pods if pod.role == "worker" and pod.state in ACTIVE}
    unheard = failed.role == "worker" and failed.name not in before.roll_call.heard
    again = failed.machine == before.failure_machine
    return unheard and again and bool(machines - {None, failed.machine})


def with_rejections(ledger: Ledger, seen: Observation) -> Ledger:
    """A kubelet that rejects a pod is not the job's fault, but may well reject the next too."""
    for pod in seen.pods:
        if pod.cause.reason == "PodRejected" and pod.name not in ledger.lost:
            retry_time = max(seen.now + REJECTION_PAUSE, ledger.retry_time or seen.now)
            pause = {"retry_time": retry_time, "last_failure": pod.cause.message}
            return ledger.model_copy(update=pause)
    return ledger


def take_notices(ledger: Ledger, report: Report | None) -> tuple[Ledger, list[Notice]]:
    """The report's notices that have not become events yet."""
    if report is None or not report.notices:
        return ledger, []
    known = report.session == ledger.notice_session
    fresh = [each for each in report.notices if not known or each.number > ledger.notice_number]
    cursor = {"notice_session": report.session, "notice_number": report.notices[-1].number}
    return ledger.model_copy(update=cursor), fresh
