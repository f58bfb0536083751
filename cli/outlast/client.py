"""Submits, follows and changes jobs on Kubernetes."""

import builtins
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from outlast.errors import ForbiddenError, JobEndedError, JobNotFoundError
from outlast.job_info import JobInfo, collection, kinds_and_name
from outlast.job_logs import job_logs
from outlast.kube import Json, Kube, NotFoundError
from outlast.overview import Overview, overview_of
from outlast.watching import describe, versions
from outlast_api.errors import InputError
from outlast_api.job import KINDS, Job
from outlast_api.jobfile import load_jobs, read_resources
from outlast_api.log_lines import LogLine
from outlast_api.status import JobStatus
from outlast_api.validation import parse_job
from outlast_core.output import keeping
from outlast_core.output.logs import Choice, Role

Goal = Literal["Succeeded", "Failed", "Running", "Suspended", "DataReady"]
JobRef = str | JobInfo
"""`NAME` or `KIND/NAME` in the client's namespace, or a job that the client has returned."""

_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")


class Client:
    """Finds the cluster and the namespace as kubectl does. Its errors are all `OutlastError`s."""

    def __init__(
        self,
        namespace: str | None = None,
        *,
        context: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
    ) -> None:
        self._kube = Kube(kubeconfig, context)
        self._namespace_given = bool(namespace)
        self.namespace = _checked(namespace or self._kube.default_namespace, "namespace")

    def submit(self, job: str | os.PathLike[str] | Mapping[str, Any] | Job) -> JobInfo:
        """Checks a job and applies it: one that exists is updated. A string is a file's path."""
        if isinstance(job, Job):
            return self._apply(job.model_dump(mode="json", exclude_unset=True, exclude_none=True))
        if isinstance(job, Mapping):
            return self._apply(dict(job))
        if (count := len(load_jobs(Path(job)))) > 1:
            raise InputError(f"{job}: holds {count} jobs; use submit_all")
        return self.submit_all(job)[0]

    def submit_all(self, file: str | os.PathLike[str]) -> builtins.list[JobInfo]:
        """A file's jobs, in its order. If one is refused, none is submitted."""
        load_jobs(Path(file))
        # As written: a path means a place in the pods, not one beside the file.
        resources = read_resources(Path(file))
        for resource in resources if len(resources) > 1 else ():
            self._apply(resource, dry_run=True)
        return list(map(self._apply, resources))

    def get(self, job: JobRef) -> JobInfo:
        namespace = job.namespace if isinstance(job, JobInfo) else self.namespace
        kinds, name = kinds_and_name(str(job))
        named = f"metadata.name={_checked(name, 'name')}"
        found = self._list(kinds, namespace, named)
        if not found:
            raise JobNotFoundError(f"there is no job {job} in the namespace {namespace}")
        if len(found) > 1:
            raise InputError(f"{name} is ambiguous; say {' or '.join(map(str, found))}")
        return found[0]

    def list(self) -> builtins.list[JobInfo]:
        """The namespace's jobs, oldest first."""
        return sorted(self._list([*KINDS], self.namespace), key=lambda job: (job.created, job.name))

    def overview(self, job: JobRef) -> Overview:
        """The job with its pods and its latest events."""
        return overview_of(self._kube, self.get(job))

    def follow(self, job: JobRef, timeout: float | None = None) -> Iterator[JobStatus]:
        """The status now and at each change, until the job has succeeded or failed.

        Leaves out a status from before the latest change of the spec. Raises WaitTimeoutError and
        JobDeletedError, and outlasts an outage of the cluster.
        """
        last = None
        for version in versions(self._kube, self._known(job), timeout):
            if version.up_to_date and version.status != last:
                yield (last := version.status)
            if version.ended:
                return

    def wait(self, job: JobRef, until: Goal = "Succeeded", timeout: float | None = None) -> JobInfo:
        """Raises JobEndedError if the job ends in another way, and what `follow` raises."""
        if until not in get_args(Goal):
            raise InputError(f"cannot wait for {until}; expected {', '.join(get_args(Goal))}")
        for version in versions(self._kube, self._known(job), timeout):
            if version.up_to_date and _has_reached(version.status, until):
                return version
            if version.ended:
                break
        raise JobEndedError(describe(version))

    def suspend(self, job: JobRef) -> JobInfo:
        """Asks the job to save and free its pods. `wait(job, "Suspended")` waits for that."""
        return self._change(job, {"suspend": True})

    def resume(self, job: JobRef) -> JobInfo:
        return self._change(job, {"suspend": False})

    def retry(self, job: JobRef) -> JobInfo:
        """Runs a failed job again, from its newest checkpoint."""
        job = self.get(job)
        if not (job.ended and job.status.phase == "Failed"):
            raise InputError(f"only a failed job can be retried, and {describe(job)}")
        return self._change(job, {"retry": job.spec.get("retry", 0) + 1})

    def rewind(self, job: JobRef, step: int, *, hold: bool = False) -> JobInfo:
        """Suspends the job, takes its output back to a kept step, and lets it go on.

        With `hold`, or if it was suspended, it stays so. This needs access to the output.
        """
        job = self.get(job)
        if job.status.phase == "Succeeded":
            raise InputError(
                f"{job} has succeeded, and cannot run again. Delete it, rewind its output "
                f"({job.output}), and apply it anew"
            )
        log = keeping.open_output(job.output)
        # The save before the stop might otherwise retire it.
        with keeping.held(log, step):
            retry = {"retry": job.spec.get("retry", 0) + 1} if job.ended else {}
            stopped = self.wait(self._change(job, {"suspend": True, **retry}), "Suspended")
            keeping.rewind(log, step)
        return stopped if hold or job.spec.get("suspend") else self.resume(job)

    def scale(self, job: JobRef, nodes: int) -> JobInfo:
        return self._change(job, {"nodes": {"count": nodes}})

    def delete(self, job: JobRef) -> None:
        """Its pods save before they go, and its output stays."""
        job = self._known(job)
        try:
            self._kube.delete(job.path)
        except NotFoundError as error:
            raise JobNotFoundError(error) from None

    def logs(
        self,
        job: JobRef,
        *,
        follow: bool = False,
        node: str | None = None,
        role: Role | None = None,
        attempt: int | None = None,
        rank: int | None = None,
        tail: int | None = None,
        from_pods: bool = False,
        warn: Callable[[str], None] = lambda _: None,
    ) -> Iterator[LogLine]:
        """What the job's processes have printed, in order of time. `follow` ends with the job.

        They come from the output, or else from the pods that exist; `warn` is then told why.
        """
        choice = Choice(node, role, attempt, rank)
        return job_logs(self._kube, self.get(job), follow, choice, tail, from_pods, warn)

    def _known(self, job: JobRef) -> JobInfo:
        return job if isinstance(job, JobInfo) else self.get(job)

    def _list(
        self, kinds: builtins.list[str], namespace: str, fields: str | None = None
    ) -> builtins.list[JobInfo]:
        """A user may have rights to only some kinds."""
        found, refusals = [], []
        for kind in kinds:
            try:
                found += self._kube.get(collection(kind, namespace), fieldSelector=fields)["items"]
            except ForbiddenError as error:
                refusals.append(error)
        # A job that is looked for may be of a kind that was refused.
        if refusals and not found and (fields or len(refusals) == len(kinds)):
            raise refusals[0]
        return list(map(JobInfo.of, found))

    def _apply(self, resource: Json, dry_run: bool = False) -> JobInfo:
        job, given = parse_job(resource), resource["metadata"]
        namespace = _checked(given.get("namespace") or self.namespace, "metadata.namespace")
        if self._namespace_given and namespace != self.namespace:
            raise InputError(f"metadata.namespace: is {namespace}, not {self.namespace}")
        # Not what `kubectl get -o yaml` adds.
        metadata = {key: given[key] for key in ("name", "labels", "annotations") if key in given}
        body = {key: resource[key] for key in ("apiVersion", "kind", "spec")}
        stored = self._kube.patch(
            f"{collection(job.kind, namespace)}/{_checked(job.metadata.name, 'metadata.name')}",
            _without_nulls(body | {"metadata": metadata}),
            "apply-patch+yaml",
            fieldManager="outlast-submit",
            force="true",
            dryRun="All" if dry_run else None,
        )
        return JobInfo.of(stored)

    def _change(self, job: JobRef, spec: Json) -> JobInfo:
        path = self._known(job).path
        try:
            return JobInfo.of(self._kube.patch(path, {"spec": spec}, fieldManager="outlast"))
        except NotFoundError as error:
            raise JobNotFoundError(error) from None


def _has_reached(status: JobStatus, goal: Goal) -> bool:
    if status.phase == "Succeeded" and goal in ("Running", "DataReady"):
        return True
    if goal == "DataReady":
        return any((each.type, each.status) == (goal, "True") for each in status.conditions)
    return status.phase == goal


def _checked(name: object, what: str) -> str:
    """It becomes part of a URL."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(f"{what}: expected lowercase letters, digits, - and ., not {name!r:.80}")
    return name


def _without_nulls(value: Any) -> Any:
    """A null stands for the default in a job file, and a server-side apply refuses it."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
