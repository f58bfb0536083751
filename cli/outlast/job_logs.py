"""A job's logs: those in its output, which outlast the pods, or else those of its pods."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from functools import partial

from outlast.errors import ClusterUnavailableError
from outlast.job_info import JobInfo
from outlast.kube import Kube, NotFoundError
from outlast.overview import PodInfo, pods_of
from outlast_api.errors import InputError, OutlastError
from outlast_api.pod_spec import CONTAINER
from outlast_core.output.logs import (
    HEAD,
    LogLine,
    Role,
    Source,
    StoredLogs,
    chosen,
    in_order,
    parse_lines,
)
from outlast_core.storage import StoreUnavailableError

_POLL_SECONDS = 2.0
# Between the API server's clock and a node's.
_SKEW = timedelta(seconds=5)
# Pods store their last lines as they go, which one on a lost node never does.
_LAST_LINES_SECONDS = 30.0
_READERS = 8


class PodLogs:
    """Each `read` gives the lines that the job's pods have printed since the one before."""

    def __init__(self, kube: Kube, job: JobInfo, wanted: Callable[[Source], bool]) -> None:
        self._kube, self._job, self._wanted = kube, job, wanted
        self._read_until: dict[str, datetime] = {}

    def pods(self) -> list[PodInfo]:
        return [pod for pod in pods_of(self._kube, self._job) if self._wanted(_source(pod))]

    def read(self, tail: int | None = None) -> Iterator[LogLine]:
        with ThreadPoolExecutor(_READERS) as pool:
            return in_order(list(pool.map(partial(self._of, tail=tail), self.pods())), tail)

    def _of(self, pod: PodInfo, tail: int | None) -> list[LogLine]:
        since = self._read_until.get(pod.name)
        try:
            content = self._kube.read(
                f"/api/v1/namespaces/{self._job.namespace}/pods/{pod.name}/log",
                container=CONTAINER,
                timestamps="true",
                # One line at least, to know where to go on from.
                tailLines=None if tail is None else max(tail, 1),
                sinceTime=since and f"{since:%Y-%m-%dT%H:%M:%SZ}",
            )
        except OutlastError as error:
            # It has not started, has just gone, or is on a node that does not answer.
            if type(error) in (InputError, NotFoundError, ClusterUnavailableError):
                return []
            raise
        lines = [x for x in parse_lines(content, _source(pod).name) if not since or x.time > since]
        if lines:
            self._read_until[pod.name] = lines[-1].time
        return lines


def job_logs(
    kube: Kube,
    job: JobInfo,
    follow: bool,
    node: str | None,
    role: Role | None,
    tail: int | None,
    from_pods: bool,
    warn: Callable[[str], None],
) -> Iterator[LogLine]:
    wanted = chosen(node, role)
    # The output may hold those of an earlier job.
    stored = StoredLogs(job.output, lambda x: wanted(x) and x.started >= job.created - _SKEW)
    logs: StoredLogs | PodLogs = stored
    if why_not := "the output was not asked" if from_pods else _why_not(stored, job):
        logs = PodLogs(kube, job, wanted)
        if not logs.pods() and (job.ended or not follow):
            which = "no such pod" if node or role else "no pods"
            raise InputError(f"{job} has {which}{'' if from_pods else f', and {why_not}'}")
        if not from_pods:
            warn(f"{why_not}, so these come from the pods")
    yield from logs.read(tail)
    ended_at = None
    while follow:
        with contextlib.suppress(ClusterUnavailableError, StoreUnavailableError):
            ended_at = (ended_at or time.monotonic()) if _has_ended(kube, job) else None
            last = ended_at and (
                not pods_of(kube, job) or time.monotonic() > ended_at + _LAST_LINES_SECONDS
            )
            yield from logs.read()
            if last:
                return
        time.sleep(_POLL_SECONDS)


def _why_not(stored: StoredLogs, job: JobInfo) -> str | None:
    try:
        return None if stored.sizes() else f"no such logs are to be seen in {job.output}"
    except (StoreUnavailableError, InputError) as error:
        return f"its output cannot be read from here ({error})"


def _has_ended(kube: Kube, job: JobInfo) -> bool:
    try:
        now = JobInfo.of(kube.get(job.path))
    except NotFoundError:
        return True
    return now.ended or now.uid != job.uid


def _source(pod: PodInfo) -> Source:
    if pod.role == "head":
        return Source(pod.created, HEAD)
    return Source(pod.created, pod.name, pod.machine or "")
