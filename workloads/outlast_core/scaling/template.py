"""A job that lends its data, tokenizer and nodes to jobs of other sizes."""

from dataclasses import dataclass
from typing import Any

from outlast_api.errors import InputError
from outlast_api.job import Job
from outlast_api.model_spec import Shape
from outlast_api.overrides import with_value
from outlast_api.validation import parse_job
from outlast_core.planning.resolve import resolve_training
from outlast_core.planning.resolved import ResolvedTraining
from outlast_core.planning.scaling_laws import PAPER, Laws

Resource = dict[str, Any]

FEWEST_FLOPS, MOST_FLOPS = 1e9, 1e28


@dataclass(frozen=True)
class Template:
    resource: Resource

    @classmethod
    def of(cls, job: Job) -> Template:
        """Without the job's length."""
        if job.kind != "PretrainJob":
            raise InputError(f"kind: the laws are those of a PretrainJob, not of {job.reference}")
        if not job.spec.model.is_new:
            raise InputError("spec.model: the laws are for random weights; give a preset or shape")
        if job.spec.training.phases:
            raise InputError("spec.training.phases: runs of other lengths cannot share them")
        resource = job.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        # What `kubectl get -o yaml` adds belongs to that one job.
        kept = "name", "namespace", "labels"
        resource["metadata"] = {k: v for k, v in resource["metadata"].items() if k in kept}
        lengths = (f"spec.training.{name}" for name in ("tokens", "steps", "epochs"))
        return cls(resource).changed(dict.fromkeys(lengths))

    def changed(self, values: dict[str, Any]) -> Template:
        """By dotted path. None removes a field."""
        resource = self.resource
        for path, value in values.items():
            resource = with_value(resource, path.split("."), value, path)
        return Template(_without_nulls(resource))

    def shaped(self, shape: Shape, vocab_size: int | None) -> Template:
        sizes = shape.model_dump(exclude_none=True) | {"vocabSize": vocab_size}
        return self.changed({"spec.model.preset": None, "spec.model.shape": sizes})

    @property
    def job(self) -> Job:
        return parse_job(self.resource)

    def training(self, laws: Laws = PAPER) -> ResolvedTraining:
        spec = self.job.spec
        return resolve_training(spec, spec.model.architecture(), None, laws=laws)

    def training_for(self, tokens: float, laws: Laws) -> ResolvedTraining:
        """The defaults of a run of this length."""
        return self.changed({"spec.training.tokens": max(round(tokens), 1)}).training(laws)


def check_flops(flops: float) -> None:
    if not FEWEST_FLOPS <= flops <= MOST_FLOPS:
        raise InputError(f"--flops: expected {FEWEST_FLOPS:g} to {MOST_FLOPS:g}, not {flops:g}")


def _without_nulls(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return {key: _without_nulls(value) for key, value in node.items() if value is not None}
