"""How `outlast status` words a job."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from outlast.job_info import JobInfo
from outlast.overview import EventInfo, Overview, PodInfo
from outlast_api.redaction import redact, without_secrets
from outlast_api.status import JobStatus

_PODS_SHOWN = 10
_STALE = "The operator has not yet seen the latest spec. If this lasts, check that it runs."
# Conditions that say nothing which the phase does not.
_PHASES = ("Running", "Succeeded", "Failed", "Suspended")
_BAD_WHEN_TRUE = ("SavesBehind",)


def job_json(job: JobInfo) -> dict[str, Any]:
    status = without_secrets(job.status)
    shown = status.model_dump(mode="json", exclude={"ledger"}, exclude_none=True)
    if status.parent_output:
        shown["parentOutput"] = redact(status.parent_output)
    return {
        "kind": job.kind,
        "namespace": job.namespace,
        "name": job.name,
        "output": redact(job.output),
        "upToDate": job.up_to_date,
        "status": shown,
    }


def overview_json(overview: Overview) -> dict[str, Any]:
    lists = {"pods": overview.pods, "events": overview.events}
    return job_json(overview.job) | {
        key: items and [without_secrets(item).model_dump(mode="json") for item in items]
        for key, items in lists.items()
    }


def job_table(jobs: Sequence[JobInfo]) -> str:
    rows = [("NAME", "PHASE", "REASON", "NODES", "STEP", "LOSS", "LEFT", "AGE")]
    for job in jobs:
        status = job.status
        step = f"{status.step}/{status.steps}" if status.steps else ""
        loss = "" if status.loss is None else f"{status.loss:.4f}"
        cause = status.phase, status.reason if job.up_to_date else "NotYetSeen"
        left = status.time_left or ""
        rows.append((str(job), *cause, _nodes(job), step, loss, left, _age(job.created)))
    return "\n".join(_columns(rows))


def explain(overview: Overview) -> str:
    job, status = overview.job, overview.job.status
    cause = f" ({status.reason})" if status.reason else ""
    lines = [f"{job} in {job.namespace} is {status.phase}{cause}"]
    lines += filter(None, [status.message, "" if job.up_to_date else _STALE])
    forbidden = [("You may not list them.",)]
    sections: dict[str, Sequence[Sequence[str]]] = {
        "Progress": [(label, value) for label, value in _progress(job) if value],
        "Conditions": list(_troubles(status)),
        "Quarantined": [(each.machine, each.why) for each in status.quarantined],
        "Pods": forbidden if overview.pods is None else _pods(overview.pods),
        "Events": forbidden if overview.events is None else list(map(_event, overview.events)),
    }
    for title, rows in sections.items():
        lines += ["", title, *(f"  {line}" for line in _columns(rows))] if rows else []
    return "\n".join(lines)


def _progress(job: JobInfo) -> Iterator[tuple[str, str]]:
    status = job.status
    if status.steps:
        done = f"{status.step:,} of {status.steps:,} ({100 * status.step // status.steps}%)"
        yield "Step", _listed(done, status.time_left and f"{status.time_left} left")
    measures = {
        "Loss": status.loss,
        "Validation loss": status.validation_loss,
        "Reward margin": status.reward_margin,
        "Reward accuracy": status.reward_accuracy,
    }
    yield from ((label, f"{value:.4f}") for label, value in measures.items() if value is not None)
    yield "Speed", f"{status.tokens_per_second:,.0f} tokens/s" if status.tokens_per_second else ""
    attempt = f"attempt {status.attempt}" if status.attempt else None
    yield "Nodes", _listed(_nodes(job), status.layout, status.transport, attempt)
    yield "Data", str(status.records or "")
    yield "Checkpoint", f"step {status.checkpoint_step:,}" if status.checkpoint_step else "none"
    yield "Output", job.output
    times = {
        "created": job.created,
        "first step": status.start_time,
        "ended": status.completion_time,
    }
    yield "Times", _listed(*(f"{what} {_age(at)} ago" for what, at in times.items() if at))


def _troubles(status: JobStatus) -> Iterator[tuple[str, ...]]:
    # A job that has ended or is suspended has no pods to be ready.
    at_rest = status.phase in ("Succeeded", "Failed", "Suspended")
    for each in status.conditions:
        bad = (each.status == "True") == (each.type in _BAD_WHEN_TRUE)
        if bad and each.type not in _PHASES and not (at_rest and each.status == "False"):
            age = _age(each.last_transition_time)
            yield f"{each.type}={each.status}", f"for {age}", each.reason, each.message


def _pods(pods: Sequence[PodInfo]) -> list[tuple[str, ...]]:
    """Of many, the head and those in trouble."""
    ranked = sorted(pods, key=lambda pod: (pod.role != "head", pod.state == "Running"))
    rows: list[tuple[str, ...]] = [
        (pod.name, pod.state, pod.machine or "", _age(pod.created), pod.message)
        for pod in ranked[:_PODS_SHOWN]
    ]
    others = Counter(pod.state for pod in ranked[_PODS_SHOWN:])
    return rows + [(f"and {count} more", state) for state, count in others.items()]


def _event(event: EventInfo) -> tuple[str, ...]:
    reason = event.reason + (f" (x{event.count})" if event.count > 1 else "")
    return f"{_age(event.time)} ago", "Warning" if event.warning else "", reason, event.message


def _nodes(job: JobInfo) -> str:
    return f"{job.status.nodes}/{job.spec.get('nodes', {}).get('count', 1)}"


def _listed(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))


def _age(moment: datetime) -> str:
    seconds = max(int((datetime.now(UTC) - moment).total_seconds()), 0)
    for unit, length in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= 2 * length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"


def _columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Never wraps or cuts a message, so that it can be searched for."""
    widths: Counter[int] = Counter()
    for row in rows:
        widths |= Counter(dict(enumerate(map(len, row))))
    for row in rows:
        cells = (" ".join(cell.split()).ljust(widths[i]) for i, cell in enumerate(row) if widths[i])
        yield "  ".join(cells).rstrip()
