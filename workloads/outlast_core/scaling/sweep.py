"""The jobs of a sweep. Runs that differ only in their length share their steps up to a decay."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

from outlast_api.errors import InputError
from outlast_api.job import GROUP, Job
from outlast_api.jobfile import MAX_JOBS
from outlast_api.model_spec import SETTINGS_OF_NEW_MODELS, ModelSpec, Shape
from outlast_core import storage
from outlast_core.planning.resolve import default_warmup
from outlast_core.planning.scaling_laws import Laws, layer_scale, model_scale
from outlast_core.scaling.shapes import shape_near
from outlast_core.scaling.template import Resource, Template, check_flops

SWEEP_LABEL, WAVE_LABEL = f"{GROUP}/sweep", f"{GROUP}/wave"
SAME_BUDGET = 1.1
"""Runs whose compute is within this factor have one budget, since steps come whole."""
_FEWEST_STEPS = 20
_VALIDATION_TOKENS = 2**22
_NAME_LETTERS = 20


class Setting(NamedTuple):
    """All that tells runs apart, but for their length."""

    shape: Shape
    batch_size: int
    learning_rate: float


Point = tuple[float, Setting]
"""With its compute."""


@dataclass(frozen=True)
class SweepJob:
    resource: Resource
    flops: float
    """Of the whole run."""
    shared_flops: float
    """Of the steps that it takes over from its parent."""
    tokens: int
    wave: int
    """1, or one more than its parent's."""


@dataclass(frozen=True)
class Grid:
    job: Job
    budgets: Sequence[float]
    points: int
    """Along each axis, at each budget. Each is twice the one before."""
    shift: int
    """Doublings from what the laws expect to the middle point."""
    laws: Laws

    def __post_init__(self) -> None:
        for flops in self.budgets:
            check_flops(flops)
        for less, more in pairwise(sorted(self.budgets)):
            if more < less * SAME_BUDGET**2:
                raise InputError(f"--flops: {less:g} and {more:g} are too close to tell apart")

    def isoflop(self) -> Iterator[Point]:
        """Each shape keeps the batch and rate of the run that it is best for, so it can branch."""
        template, length = Template.of(self.job), self.job.spec.data.sequence_length
        for flops in self.budgets:
            for scale in self._around(self.laws.model_scale.at(flops), anchor=1):
                shape = shape_near(scale, length)
                tokens = self.laws.optimal_tokens(_scale_of(shape, length))
                training = template.shaped(shape, None).training_for(tokens, self.laws)
                yield flops, Setting(shape, training.global_batch_size, training.learning_rate)

    def settings(self) -> Iterator[Point]:
        """For the job's own model, around its own batch and rate if it gives them."""
        template, spec = Template.of(self.job), self.job.spec
        shape = spec.model.as_preset.shape
        scale = model_scale(spec.model.architecture(), spec.data.sequence_length)
        shaped = template.shaped(shape, None)
        first = shaped.training_for(min(self.budgets) / scale, self.laws)
        for flops in self.budgets:
            usual = shaped.training_for(flops / scale, self.laws)
            sizes = filter(None, map(round, self._around(usual.global_batch_size, anchor=1)))
            rates = self._around(usual.learning_rate, anchor=first.learning_rate)
            yield from ((flops, Setting(shape, *each)) for each in product(sizes, rates))

    def _around(self, value: float, anchor: float) -> list[float]:
        """All budgets take their points from one lattice, or none would be shared."""
        first = round(math.log2(value / anchor) - (self.points - 1) / 2) + self.shift
        return [anchor * 2.0**place for place in range(first, first + self.points)]


def jobs_of(job: Job, points: Iterator[Point], branch: bool = True) -> list[SweepJob]:
    """Parents first."""
    if not job.spec.data.validation:
        raise InputError("spec.data.validation: is required, since runs are compared on it")
    lines: dict[Setting, set[float]] = defaultdict(set)
    for flops, setting in points:
        lines[setting].add(flops)
    if (count := sum(map(len, lines.values()))) > MAX_JOBS:
        raise InputError(
            f"this sweep has {count} jobs, and a file holds {MAX_JOBS}; give fewer --flops or "
            "--points"
        )
    # Cosine's rate depends on the length from the first step after the warm-up.
    branch = branch and job.spec.training.schedule.type != "cosine"
    jobs = [
        each
        for setting, budgets in lines.items()
        for line in ([sorted(budgets)] if branch else [[flops] for flops in sorted(budgets)])
        for each in _line(job, setting, line)
    ]
    return sorted(jobs, key=lambda each: each.wave)


def _line(job: Job, setting: Setting, budgets: list[float]) -> Iterator[SweepJob]:
    spec, length = job.spec, job.spec.data.sequence_length
    step_tokens = setting.batch_size * length
    step_flops = step_tokens * _scale_of(setting.shape, length)
    lengths = [round(flops / step_flops) for flops in budgets]
    if lengths[0] < _FEWEST_STEPS:
        raise InputError(
            f"--flops: {budgets[0]:g} pays for {lengths[0]} steps of {setting.batch_size:,} "
            f"sequences with {_size_name(setting.shape)}, and a run needs {_FEWEST_STEPS}; give "
            "more, fewer --points, or a smaller spec.training.globalBatchSize"
        )
    template = _line_template(job, setting, lengths[0])
    origin, shared = template, 0
    for wave, (flops, steps) in enumerate(zip(budgets, lengths, strict=True), start=1):
        name = f"c{flops:.3g}-{_size_name(setting.shape)}".replace("+", "")
        name += f"-b{setting.batch_size}-r{setting.learning_rate:.3g}"
        output = storage.join(spec.output, name)
        labels = template.resource["metadata"].get("labels") or {}
        own = {
            "metadata.name": f"{sweep_name(job)}-{name}".replace(".", "p"),
            "metadata.labels": labels | {SWEEP_LABEL: sweep_name(job), WAVE_LABEL: str(wave)},
            "spec.training.steps": steps,
            "spec.training.validationEvery": spec.training.validation_every or steps,
            "spec.output": output,
        }
        resource = origin.changed(own).resource
        yield SweepJob(resource, steps * step_flops, shared * step_flops, steps * step_tokens, wave)
        shared = min(template.changed(own).training().decays(), default=steps)
        origin = _branching(template, output, shared)


def _line_template(job: Job, setting: Setting, fewest_steps: int) -> Template:
    training, length = job.spec.training, job.spec.data.sequence_length
    warmup = training.schedule.warmup_steps
    # The default is a batch, so runs of other batch sizes would be scored on other samples.
    samples = training.validation_samples or min(_VALIDATION_TOKENS // length, 2**20)
    settings = {
        "globalBatchSize": setting.batch_size,
        "learningRate": setting.learning_rate,
        "schedule.warmupSteps": default_warmup(fewest_steps) if warmup is None else warmup,
        "validationSamples": samples,
    }
    template = Template.of(job).shaped(setting.shape, job.spec.model.as_preset.shape.vocab_size)
    return template.changed({f"spec.training.{key}": value for key, value in settings.items()})


def _branching(template: Template, output: str, step: int) -> Template:
    """The last step before a decay is always saved, and retention keeps it."""
    inherited = (ModelSpec.model_fields[name].alias for name in SETTINGS_OF_NEW_MODELS)
    gone = dict.fromkeys(f"spec.model.{key}" for key in ("shape", *inherited))
    return template.changed(gone | {"spec.model.fromCheckpoint": {"output": output, "step": step}})


def sweep_name(job: Job) -> str:
    """Short enough to leave room in the name of a resource."""
    letters = re.sub("[^a-z0-9]+", "-", job.metadata.name.lower())[:_NAME_LETTERS]
    return letters.strip("-") or "sweep"


def _size_name(shape: Shape) -> str:
    return f"{shape.layers}x{shape.hidden_size}"


def _scale_of(shape: Shape, length: int) -> int:
    return shape.layers * layer_scale(shape.hidden_size, length)
