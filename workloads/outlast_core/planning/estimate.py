"""What `outlast plan` can know of a job's steps without its data."""

from typing import NamedTuple

from outlast_api.architecture import Architecture
from outlast_api.job import JobSpec
from outlast_core.planning.course import branched
from outlast_core.planning.resolve import estimate_batch_size, has_known_length, resolve_training
from outlast_core.planning.resolved import Branch, ResolvedTraining

_ENDLESS_STEPS = 10**12


class Estimate(NamedTuple):
    batch_size: int
    """The largest, which the layout must hold."""
    has_smaller_batches: bool
    steps: int | None
    """None if the length depends on the data, as with `samples`."""
    samples: int | None
    """Those that the job trains on itself, without a parent's."""


def estimate_steps(spec: JobSpec, model: Architecture, branch: Branch | None) -> Estimate:
    def resolve(spec: JobSpec) -> ResolvedTraining:
        if not has_known_length(spec):
            assumed = {
                "steps": _ENDLESS_STEPS,
                "global_batch_size": estimate_batch_size(spec, model),
            }
            spec = spec.model_copy(update={"training": spec.training.model_copy(update=assumed)})
        return resolve_training(spec, model, None)

    training = branched(spec, branch, resolve) if branch else resolve(spec)
    steps_by_size = training.steps_by_batch_size(branch.step + 1 if branch else 1)
    samples = sum(size * steps for size, steps in steps_by_size.items())
    length = (training.steps, samples) if has_known_length(spec) else (None, None)
    return Estimate(max(steps_by_size), len(steps_by_size) > 1, *length)
