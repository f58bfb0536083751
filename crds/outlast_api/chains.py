"""Jobs that start from other jobs' results, through `model.fromJob`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from outlast_api.errors import InputError
from outlast_api.job import Job
from outlast_api.model_spec import JobReference

FIELD = "spec.model.fromJob"


@dataclass(frozen=True)
class Link:
    """A job of a file, with the job that it starts from if that is in the file too."""

    job: Job
    parent: Link | None = None

    @property
    def parent_output(self) -> str | None:
        return self.parent.job.spec.output if self.parent else None

    @property
    def lineage(self) -> list[Job]:
        """The first job of the chain, and so on up to this one."""
        return [*(self.parent.lineage if self.parent else ()), self.job]


def cycle_through(
    start: JobReference, parents: Mapping[JobReference, JobReference | None]
) -> str | None:
    """A message, if `start` waits for itself."""
    path = [start]
    while (parent := parents.get(path[-1])) and parent not in path:
        path.append(parent)
    if parent != start:
        return None
    return f"{FIELD}: the references form a cycle: {' -> '.join(map(str, [*path, start]))}"


def link_jobs(jobs: Sequence[Job]) -> list[Link]:
    """In the given order, except that a job comes after its parent. Raises InputError."""
    _check_distinct(jobs)
    by_reference = {job.reference: job for job in jobs}
    parents = {job.reference: job.spec.model.from_job for job in jobs}
    for reference in parents:
        if cycle := cycle_through(reference, parents):
            raise InputError(cycle)
    links: dict[JobReference, Link] = {}

    def link(reference: JobReference | None) -> Link | None:
        if reference is None or reference not in by_reference:
            return None
        if reference not in links:
            links[reference] = Link(by_reference[reference], link(parents[reference]))
        return links[reference]

    for reference in parents:
        link(reference)
    return list(links.values())


def _check_distinct(jobs: Sequence[Job]) -> None:
    for index, job in enumerate(jobs):
        for earlier in jobs[:index]:
            if earlier.reference == job.reference:
                raise InputError(f"metadata.name: there are two of {job.reference}; rename one")
            if earlier.spec.output.rstrip("/") == job.spec.output.rstrip("/"):
                raise InputError(
                    f"spec.output: {earlier.reference} and {job.reference} both write to "
                    f"{job.spec.output}; give each job an output of its own"
                )
