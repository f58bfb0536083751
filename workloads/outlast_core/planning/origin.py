"""The weights that a spec starts from, whichever way it names them."""

from outlast_api.chains import FIELD
from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.model_spec import CheckpointReference
from outlast_core.data.files import first_reading
from outlast_core.output.checks import is_complete
from outlast_core.output.keeping import kept_as, kept_at, open_output
from outlast_core.output.log import CheckpointId, RunLog
from outlast_core.planning.resolved import Branch, ResolvedJob
from outlast_core.weights.pinning import Pinned, pin_weights

BRANCH_FIELD = "spec.model.fromCheckpoint"


def pin_origin(spec: JobSpec, parent_output: str | None = None) -> Pinned | None:
    """None for a model with random weights. `parent_output` is that of `model.fromJob`."""
    if named := spec.model.from_checkpoint:
        log, checkpoint = branch_point(named)
        return pin_weights(checkpoint.uri(log.output), BRANCH_FIELD)
    parent = spec.model.from_job
    if parent is None:
        return pin_weights(spec.model.weights) if spec.model.weights else None
    if parent_output is None:
        raise missing_parent(spec)
    if not is_complete(RunLog(parent_output)):
        raise InputError(f"{FIELD}: {parent} has no finished model in {parent_output}; run it")
    return pin_weights(parent_output, FIELD)


def branch_point(named: CheckpointReference) -> tuple[RunLog, CheckpointId]:
    with first_reading(BRANCH_FIELD):
        log = open_output(named.output)
        checkpoint = kept_as(log, named.name) if named.name else kept_at(log, named.step)
    if checkpoint.step != named.step:
        raise InputError(f"{BRANCH_FIELD}.name: {named.name} is not of step {named.step}")
    return log, checkpoint


def parent_job(parent: RunLog, checkpoint: CheckpointId) -> ResolvedJob:
    """The job that took the checkpoint's steps, with those steps as its `branch`."""
    job, step = parent.job_of(checkpoint), checkpoint.step
    phases = [phase for phase in job.training.phases if phase.from_step <= step]
    mixes = {at: mix for at, mix in job.training.mixes.items() if at <= step}
    read = [len(job.data.first_sources), *(max(mix) + 1 for mix in mixes.values())]
    past = Branch(
        checkpoint=checkpoint.uri(parent.output),
        step=step,
        training=job.training.model_copy(update={"phases": phases, "mixes": mixes}),
        sources=max(read),
        model=job.branch.model if job.branch else parent.spec.model,
    )
    return job.model_copy(update={"branch": past})


def inherited_job(spec: JobSpec) -> ResolvedJob | None:
    """For a branch's `model` and `branch`. One that has started no longer needs its parent."""
    if not (named := spec.model.from_checkpoint):
        return None
    try:
        return parent_job(*branch_point(named))
    except InputError:
        own = RunLog(spec.output)
        if own.creation and own.spec.model.from_checkpoint == named:
            return own.course
        raise


def missing_parent(spec: JobSpec) -> InputError:
    return InputError(
        f"{FIELD}: {spec.model.from_job} is missing; put it in the same file, or name its output "
        "in spec.model.weights"
    )
