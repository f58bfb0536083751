"""A job's logs: those in its output, which outlast the pods, or else those of its pods."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

from outlast.errors import ClusterUnavailableError
from outlast.job_info import JobInfo
from outlast.kube import Kube, NotFoundError
from outlast.overview import PodInfo, pods_of
from outlast_api.errors import InputError, OutlastError
from outlast_api.log_lines import LogLine
from outlast_api.pod_spec import CONTAINER
from outlast_core.output.logs import HEAD, Choice, Source, StoredLogs, in_order
from outlast_core.storage import StoreUnavailableError

_POLL_SECONDS = 2.0
# Between the API server's clock and a node's.
_SKEW = timedelta(seconds=5)
# Pods store their last lines as they go, which one on a lost node never does.
_LAST_LINES_SECONDS = 30.0
_READERS = 8


class PodLogs:
    """Each `read` gives the lines that the job's pods have printed since the one before."""

    def __init__(self, kube: Kube, job: JobInfo, choice: Choice) -> None:
        self._kube, self._job, self._choice = kube, job, choice
        self._read_until: dict[str, datetime] = {}
        self._unread: dict[str, OutlastError] = {}
        self._any_read = False

    def pods(self) -> list[PodInfo]:
        pods = pods_of(self._kube, self._job)
        return [pod for pod in pods if self._choice.has_source(_source(pod))]

    def account(self, warn: Callable[[str], None]) -> None:
        """For the pods whose last read failed. Raises if no read has succeeded."""
        for name, error in sorted(self._unread.items()):
            if not self._any_read:
                kind = InputError if isinstance(error, NotFoundError) else type(error)
                raise kind(f"no pod's log of {self._job} can be read; {name}: {error}")
            warn(f"the log of {name} cannot be read: {error}")

    def read(self, tail: int | None = None) -> Iterator[LogLine]:
        with ThreadPoolExecutor(_READERS) as pool:
            return in_order(list(pool.map(partial(self._of, tail=tail), self.pods())), tail)

    def _of(self, pod: PodInfo, tail: int | None) -> list[LogLine]:
        since = self._read_until.get(pod.name)
        # Kubernetes would count the lines that are not chosen too.
        tail = tail if self._choice.attempt is None and self._choice.rank is None else None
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
                self._unread[pod.name] = error
                return []
            raise
        self._any_read = True
        self._unread.pop(pod.name, None)
        lines = [x for x in _parse(content, _source(pod).name) if not since or x.time > since]
        if lines:
            self._read_until[pod.name] = lines[-1].time
        return list(filter(self._choice.has_line, lines))


def _parse(content: bytes, node: str) -> Iterator[LogLine]:
    """With the times that Kubernetes gives, since the next read goes by those."""
    for line in content.decode(errors="replace").split("\n"):
        stamp, _, text = line.partition(" ")
        with contextlib.suppress(ValueError):
            at = datetime.fromisoformat(stamp).astimezone(UTC)
            # A process that cannot start, or dies of a signal, prints plain text.
            record = LogLine.decode(text) or LogLine(time=at, node=node, message=text)
            yield record.model_copy(update={"time": at})


def job_logs(
    kube: Kube,
    job: JobInfo,
    follow: bool,
    choice: Choice,
    tail: int | None,
    from_pods: bool,
    warn: Callable[[str], None],
) -> Iterator[LogLine]:
    # The output may hold those of an earlier job.
    stored = StoredLogs(job.output, choice._replace(since=job.created - _SKEW))
    logs: StoredLogs | PodLogs = stored
    if why_not := "the output was not asked" if from_pods else _why_not(stored, job):
        logs = PodLogs(kube, job, choice)
        if not logs.pods() and (job.ended or not follow):
            which = "no such pod" if choice.node or choice.role else "no pods"
            raise InputError(f"{job} has {which}{'' if from_pods else f', and {why_not}'}")
        if not from_pods:
            warn(f"{why_not}, so these come from the pods")
    yield from logs.read(tail)
    if follow:
        yield from _until_the_end(kube, job, logs)
    if isinstance(logs, PodLogs):
        # At the end of a job its pods go, which is no news.
        logs.account((lambda _: None) if follow else warn)


def _until_the_end(kube: Kube, job: JobInfo, logs: StoredLogs | PodLogs) -> Iterator[LogLine]:
    ended_at = None
    while True:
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
