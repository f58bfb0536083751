"""A job with `model.fromJob` has no pods until that job has succeeded."""

from typing import NamedTuple

from outlast_api.chains import FIELD, cycle_through
from outlast_api.model_spec import JobReference
from outlast_api.report import Phase
from outlast_api.status import FINAL_PHASES
from outlast_operator.identity import Json
from outlast_operator.observation import Cause, Observation


class Hold(NamedTuple):
    """Why a job cannot start: for now if Pending, and for good if Failed."""

    phase: Phase
    cause: Cause


def awaited(resource: Json) -> JobReference | None:
    """The job's parent, unless it has already taken that job's result."""
    if resource.get("status", {}).get("parentOutput"):
        return None
    parent = resource["spec"]["model"].get("fromJob")
    return JobReference.model_validate(parent) if parent else None


def is_awaited(resource: Json, neighbours: list[Json]) -> bool:
    """Whether a job of its namespace has yet to learn how it ended."""
    own = resource["kind"], resource["metadata"]["name"]
    unended = (job for job in neighbours if job.get("status", {}).get("phase") not in FINAL_PHASES)
    return any((parent := awaited(job)) and (parent.kind, parent.name) == own for job in unended)


def parent_output(seen: Observation, parent: JobReference) -> str | Hold:
    own = JobReference.model_construct(kind=seen.identity.kind, name=seen.identity.name)
    parents = {reference: awaited(job) for reference, job in seen.ancestors.items()}
    if cycle := cycle_through(own, parents | {own: parent}):
        return Hold("Failed", Cause("InvalidInput", cycle))
    resource = seen.ancestors.get(parent)
    if resource is None:
        message = (
            f"{FIELD}: there is no {parent} in namespace {seen.identity.namespace}; apply it, or "
            "make this job anew with that job's output in spec.model.weights"
        )
        return Hold("Pending", Cause("ParentMissing", message))
    status = resource.get("status", {})
    match status.get("phase", "Pending"):
        case "Succeeded":
            return str(resource["spec"]["output"])
        # One that is being deleted may be about to be applied again, mended.
        case "Failed" if "deletionTimestamp" not in resource["metadata"]:
            message = f"{FIELD}: {parent} has failed: {status.get('message', '')}"
            return Hold("Failed", Cause("ParentFailed", message))
        case phase:
            message = f"waiting for {parent} to succeed; it is {phase}"
            return Hold("Pending", Cause("WaitingForParent", message))
