"""When a job stops before its end, runs again after failing, and is deleted."""

from datetime import datetime, timedelta

from outlast_api.job import JobSpec
from outlast_api.report import ENDED, Phase
from outlast_api.status import JobStatus, Ledger
from outlast_operator.identity import Json
from outlast_operator.ledger import FORGIVEN
from outlast_operator.observation import ACTIVE, ALIVE, Cause, Observation

# After this the pods are deleted, and have their grace period left in which to save.
SAVE_PATIENCE = timedelta(minutes=5)


def with_clock(ledger: Ledger, seen: Observation) -> Ledger:
    """Counts the time for which workers have had Nodes, without a write while they do."""
    active = any(pod.role == "worker" and pod.machine and pod.state in ALIVE for pod in seen.pods)
    if active == bool(ledger.active_since):
        return ledger
    clock = {
        "active_seconds": _active_seconds(ledger, seen.now),
        "active_since": seen.now if active else None,
    }
    return ledger.model_copy(update=clock)


def _active_seconds(ledger: Ledger, now: datetime) -> int:
    return ledger.active_seconds + int((now - (ledger.active_since or now)).total_seconds())


def wanted_stop(spec: JobSpec, ledger: Ledger, now: datetime) -> tuple[Phase, Cause] | None:
    deadline = spec.active_deadline_seconds
    if deadline is not None and _active_seconds(ledger, now) >= deadline:
        message = f"it has had workers for its activeDeadlineSeconds ({deadline})"
        return "Failed", Cause("DeadlineExceeded", message)
    return ("Suspended", Cause("Suspended", "spec.suspend is true")) if spec.suspend else None


def with_stop(status: JobStatus, seen: Observation, wanted: bool) -> Ledger:
    asked = (status.ledger.stop_asked or seen.now) if wanted else None
    waits = asked is not None and seen.now < asked + SAVE_PATIENCE and _needs_a_head(status, seen)
    return status.ledger.model_copy(update={"stop_asked": asked, "stop_waits": waits})


def _needs_a_head(status: JobStatus, seen: Observation) -> bool:
    """Whether workers may hold steps that no head is there to store."""
    report, revision = seen.report, status.ledger.revision
    if report and (report.phase in ENDED or (seen.in_charge and report.connected)):
        return False
    current = (pod for pod in seen.pods if (pod.role, pod.revision) == ("worker", revision))
    running = any(pod.state in ACTIVE and pod.address for pod in current)
    # A head that is starting reports the checkpoint's step, so a job's own step says nothing here.
    return running and status.start_time is not None


def is_saving(seen: Observation, asked: datetime) -> bool:
    """The head is asked before it is deleted, since only then can it report what it saved."""
    return bool(seen.report and seen.report.phase not in ENDED and seen.now < asked + SAVE_PATIENCE)


def wants_retry(resource: Json, status: JobStatus) -> bool:
    return status.phase == "Failed" and resource["spec"].get("retry", 0) > status.ledger.retry


def reopened(status: JobStatus) -> JobStatus:
    fresh = {"active_seconds": 0, "active_since": None, "retry_time": None, "shortage": None}
    return status.model_copy(
        update={
            "phase": "Recovering" if status.start_time else "Pending",
            "ledger": status.ledger.model_copy(update=FORGIVEN | fresh),
        }
    )


def expiry(resource: Json, status: JobStatus) -> datetime | None:
    """When a job that has ended is to be deleted."""
    ttl = resource["spec"].get("ttlSecondsAfterFinished")
    if ttl is None or status.completion_time is None or wants_retry(resource, status):
        return None
    return status.completion_time + timedelta(seconds=ttl)
