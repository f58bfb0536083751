"""Follows one job through broken watches and restarts of the API server."""

import math
import time
from collections.abc import Iterator

from outlast.errors import ClusterUnavailableError, JobDeletedError, WaitTimeoutError
from outlast.job_info import JobInfo, collection
from outlast.kube import TIMEOUT_SECONDS, Kube
from outlast_api.errors import InputError

_WATCH_SECONDS = 60
_PAUSE_SECONDS = 1.0
# An API server that has just started refuses requests until it has read its roles and CRDs.
_WARM_UP_SECONDS = 30.0


def versions(kube: Kube, job: JobInfo, timeout: float | None) -> Iterator[JobInfo]:
    """The job as it is now, and after each change. Ends only by raising."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    last_outage = -math.inf
    while True:
        trouble: Exception | None = None
        try:
            for job in _one_watch(kube, job, deadline):  # noqa: B020
                yield job
        except ClusterUnavailableError as error:
            trouble, last_outage = error, time.monotonic()
        except InputError as error:
            if time.monotonic() > last_outage + _WARM_UP_SECONDS:
                raise
            trouble = error
        if (left := deadline - time.monotonic()) <= 0:
            raise WaitTimeoutError(f"timed out after {timeout:g} s: {trouble or describe(job)}")
        time.sleep(min(_PAUSE_SECONDS, left))


def describe(job: JobInfo) -> str:
    if not job.up_to_date:
        return f"the operator has not yet seen the latest spec of {job}"
    status = job.status
    return f"{job} is {status.phase} ({status.reason}){status.message and f': {status.message}'}"


def _one_watch(kube: Kube, job: JobInfo, deadline: float) -> Iterator[JobInfo]:
    def at_most(seconds: float) -> int:
        return math.ceil(max(min(seconds, deadline - time.monotonic()), 1))

    path, named = collection(job.kind, job.namespace), f"metadata.name={job.name}"
    deleted = JobDeletedError(f"{job} was deleted; its output stays in {job.output}")
    # A list, unlike a get, tells a deleted job from an API that is not served yet.
    listing = kube.get(path, at_most(TIMEOUT_SECONDS), fieldSelector=named)
    if [item["metadata"]["uid"] for item in listing["items"]] != [job.uid]:
        raise deleted
    yield JobInfo.of(listing["items"][0])
    if time.monotonic() >= deadline:
        return
    since = listing["metadata"]["resourceVersion"]
    seconds = at_most(_WATCH_SECONDS)
    for change, resource in kube.watch(path, seconds, fieldSelector=named, resourceVersion=since):
        yield JobInfo.of(resource)
        if change == "DELETED":
            raise deleted
