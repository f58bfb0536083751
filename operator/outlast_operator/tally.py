"""What the operator's metrics show. The loops keep it up to date, so a scrape asks nobody."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, get_args

from outlast_api.job import KINDS
from outlast_api.report import Phase
from outlast_api.status import FINAL_PHASES
from outlast_observability.metrics import Operator
from outlast_operator.identity import Identity, Json

FAILURE_SHOWN_SECONDS = 3600
# A short time to live must not delete a job before its failure has raised an alert.
DELETED_FAILURE_SHOWN_SECONDS = 300


@dataclass(frozen=True)
class _Job:
    uid: str
    phase: str
    reason: str
    nodes: dict[str, int]
    failed_at: float | None
    deleted: bool = False

    def shows_failure(self, now: float) -> bool:
        seconds = DELETED_FAILURE_SHOWN_SECONDS if self.deleted else FAILURE_SHOWN_SECONDS
        return self.failed_at is not None and now < self.failed_at + seconds


class Tally:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock, self._started_at = clock, clock()
        self._jobs: dict[tuple[str, ...], _Job] = {}
        # From zero, or Prometheus would not see the first rise.
        self._passes = {"success": 0.0, "error": 0.0}
        self._pod_writes = {"create": 0.0, "delete": 0.0}
        self._seconds = 0.0

    def see(self, identity: Identity, job: Json | None) -> None:
        """None for a job that is gone."""
        key = identity.metric_labels
        if job and "deletionTimestamp" not in job["metadata"]:
            self._jobs[key] = _summary(job)
        elif (known := self._jobs.get(key)) and known.uid == identity.uid:
            self._jobs[key] = replace(known, deleted=True)
            self._forget_deleted()

    @contextmanager
    def timing_a_pass(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except Exception:
            self._passes["error"] += 1
            raise
        else:
            self._passes["success"] += 1
        finally:
            self._seconds += time.monotonic() - began

    def count_pod_write(self, action: Literal["create", "delete"]) -> None:
        self._pod_writes[action] += 1

    def readings(self) -> Operator:
        self._forget_deleted()
        now, jobs = self._clock(), self._jobs
        counts = Counter((kind, job.phase) for (_, kind, _), job in jobs.items() if not job.deleted)
        unfinished = {key: job for key, job in jobs.items() if job.phase not in FINAL_PHASES}
        return Operator(
            start_time_seconds=self._started_at,
            jobs={(k, phase): counts[k, phase] for k in KINDS for phase in get_args(Phase)},
            job_info={(*key, job.phase, job.reason): 1 for key, job in unfinished.items()},
            job_nodes={
                (*key, state): count
                for key, job in unfinished.items()
                for state, count in job.nodes.items()
            },
            job_failure_time_seconds={
                (*key, job.reason): job.failed_at
                for key, job in jobs.items()
                if job.failed_at and job.shows_failure(now)
            },
            reconciles_total=self._passes,
            reconcile_seconds_total=self._seconds,
            pod_writes_total=self._pod_writes,
        )

    def _forget_deleted(self) -> None:
        now = self._clock()
        self._jobs = {
            key: job for key, job in self._jobs.items() if not job.deleted or job.shows_failure(now)
        }


def _summary(job: Json) -> _Job:
    status, nodes = job.get("status", {}), job["spec"]["nodes"]
    phase = status.get("phase", "Pending")
    failed = status.get("completionTime") if phase == "Failed" else None
    return _Job(
        uid=job["metadata"]["uid"],
        phase=phase,
        reason=status.get("reason", ""),
        nodes={
            "wanted": nodes["count"],
            "minimum": nodes["min"],
            "training": status.get("nodes", 0),
        },
        failed_at=datetime.fromisoformat(failed).timestamp() if failed else None,
    )
