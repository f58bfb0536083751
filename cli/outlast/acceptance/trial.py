"""Runs the two jobs in turn, breaks the first, gathers what they leave, and removes it all."""

import contextlib
import time
from collections.abc import Callable

from outlast.acceptance.jobs import KIND, TrialJobs
from outlast.acceptance.verdicts import COMPARED_STEPS, Evidence, steps_after
from outlast.client import Client
from outlast.errors import (
    ClusterUnavailableError,
    InputError,
    JobEndedError,
    JobNotFoundError,
    OutlastError,
    WaitTimeoutError,
)
from outlast.job_info import JobInfo
from outlast.kube import Kube
from outlast.overview import pods_of
from outlast.watching import describe
from outlast_api.job import Job
from outlast_api.status import JobStatus
from outlast_core import storage
from outlast_core.output.history import read_history
from outlast_core.output.link import read_link_speed
from outlast_core.output.log import Commit, RunLog
from outlast_core.planning.planner import plan_job

WAITS_OF_A_JOB = 3
_STEPS_BEFORE_THE_BREAK = 5
# The head's grace period, and the time after which the operator uses force.
_STOP_SECONDS = 900.0
_POLL_SECONDS = 1.0


class Trial:
    """`timeout` is for each wait, and `say` is told of the progress."""

    def __init__(
        self,
        client: Client,
        kube: Kube,
        jobs: TrialJobs,
        timeout: float,
        say: Callable[[str], None],
    ) -> None:
        self._client, self._kube, self._jobs = client, kube, jobs
        self._timeout, self._say = timeout, say
        self._broken, self._unbroken = jobs.job("broken", measures_link=True), jobs.job("unbroken")
        self._pods = f"/api/v1/namespaces/{client.namespace}/pods"
        self._live: dict[str, JobInfo | None] = {}
        """Jobs that may exist or have pods. None until the cluster has answered."""
        self._deadlines: dict[str, float] = {}
        self._has_files = False
        self.keeps_records = False
        """Whether the jobs' logs and history are to stay, to show why a check failed."""
        self._broken_attempt: int | None = None
        self._transport: str | None = None

    def run(self) -> Evidence:
        """Raises only if the first job cannot be submitted."""
        # Without this right it could not tell when its jobs are gone.
        self._kube.get(self._pods, limit=1)
        self._write_data()
        job, trouble = self._submit(self._broken), None
        try:
            self._break(job)
            self._stop_jobs()
            if resumed := steps_after(self._broken_attempt, read_history(job.output)):
                self._wait_for_step(self._submit(self._unbroken), resumed[-1]["step"])
        except OutlastError as error:
            trouble = str(error)
            self._say(trouble)
        # `clean_up` meets the same hindrance, once what was measured has been shown.
        with contextlib.suppress(WaitTimeoutError):
            self._stop_jobs()
        return self._evidence(trouble)

    def clean_up(self) -> None:
        """May be called again. The files go last, since pods save as they stop."""
        self._stop_jobs()
        if self._has_files and self.keeps_records:
            for folder in self._jobs.bulk("broken", "unbroken"):
                storage.remove(folder)
            self._say(f"the jobs' logs and history stay in {self._jobs.folder}")
        elif self._has_files:
            self._say(f"removing {self._jobs.folder}")
            storage.remove(self._jobs.folder)
        self._has_files = False

    def leftovers(self) -> list[str]:
        jobs = [f"{KIND}/{name} in {self._client.namespace}" for name in self._live]
        return jobs + [self._jobs.folder] * self._has_files

    def _write_data(self) -> None:
        self._say(f"writing synthetic data to {self._jobs.folder}")
        self._has_files = True
        try:
            self._jobs.write_data()
        except InputError:
            # A store that refuses a write will most likely refuse this too.
            with contextlib.suppress(OutlastError, OSError):
                storage.remove(self._jobs.folder)
            self._has_files = False
            raise

    def _submit(self, job: Job) -> JobInfo:
        self._live[name := job.metadata.name] = None
        try:
            self._live[name] = submitted = self._client.submit(job)
        except InputError:
            del self._live[name]
            raise
        return submitted

    def _break(self, job: JobInfo) -> None:
        before = self._wait_for_step(job, _STEPS_BEFORE_THE_BREAK)
        self._transport = before.transport
        if not (link := read_link_speed(job.output)):
            raise OutlastError(f"{job} did not measure its link: its image is too old")
        # A node that surely trains. The name comes from a file, so it is checked.
        if link.first_node not in (pod.name for pod in pods_of(self._kube, job)):
            raise OutlastError(f"{job} has lost its pod {link.first_node} by itself")
        self._say(f"deleting its pod {link.first_node}")
        self._kube.delete(f"{self._pods}/{link.first_node}")
        self._broken_attempt = before.attempt
        after = self._wait(job, lambda status: status.attempt > before.attempt)
        self._wait_for_step(job, after.step + COMPARED_STEPS)

    def _wait_for_step(self, job: JobInfo, step: int) -> JobStatus:
        self._say(f"waiting for step {step} of {job}")
        return self._wait(job, lambda status: status.reason == "Training" and status.step >= step)

    def _wait(self, job: JobInfo, condition: Callable[[JobStatus], bool]) -> JobStatus:
        last = None
        for status in self._client.follow(job, self._timeout):
            if (state := f"  {status.phase} ({status.reason})") != last:
                self._say(state + (status.message and f": {status.message}"))
            last = state
            if condition(status):
                return status
        raise JobEndedError(describe(self._client.get(job)))

    def _stop_jobs(self) -> None:
        for name in list(self._live):
            self._say(f"deleting {KIND}/{name}, and waiting for its pods to go")
            deadline = self._deadlines.setdefault(name, time.monotonic() + _STOP_SECONDS)
            while hindrance := self._try_to_stop(name):
                if time.monotonic() > deadline:
                    raise WaitTimeoutError(f"cannot stop {KIND}/{name}: {hindrance}")
                time.sleep(_POLL_SECONDS)
            del self._live[name]

    def _try_to_stop(self, name: str) -> str | None:
        """Returns what is in the way."""
        try:
            with contextlib.suppress(JobNotFoundError):
                self._live[name] = known = self._live[name] or self._client.get(f"{KIND}/{name}")
                self._client.delete(known)
            job = self._live[name]
            pods = pods_of(self._kube, job) if job else []
        except ClusterUnavailableError as error:
            return str(error)
        return f"its pod {pods[0].name} is still there" if pods else None

    def _evidence(self, trouble: str | None) -> Evidence:
        spec, outputs = self._broken.spec, (self._broken.spec.output, self._unbroken.spec.output)
        logs = [RunLog(output, field="", whole=True) for output in outputs]
        link = read_link_speed(spec.output)
        return Evidence(
            precision=spec.training.precision,
            max_interval=spec.checkpoint.max_interval,
            workers_per_node=spec.nodes.workers,
            broken=read_history(outputs[0]),
            unbroken=read_history(outputs[1]),
            broken_attempt=self._broken_attempt,
            link=link,
            transport=self._transport,
            plan=plan_job(spec, logs[0].job, spec.nodes.count, link.device) if link else None,
            commits=[commit for log in logs for _, commit in log.events(Commit)],
            trouble=trouble,
        )
