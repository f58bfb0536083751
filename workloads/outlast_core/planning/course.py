"""What each step of a spec trains on, and at which rate, once its sources are prepared."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_api.training_spec import TrainingPhase
from outlast_core.data.prepared import PreparedData, PreparedSource, first_weights
from outlast_core.planning.resolve import mean_sample_tokens, resolve_training, with_phases
from outlast_core.planning.resolved import Branch, ResolvedJob, ResolvedTraining, in_force_at
from outlast_core.planning.source_keys import mixes_of, training_sources


def on_course(
    spec: JobSpec, job: ResolvedJob, prepared: Mapping[str, PreparedSource]
) -> ResolvedJob:
    """`job` with the training of `spec`. `prepared` has, by key, each source that `job` lacks."""
    own, branch = {source.key: source for source in job.data.sources}, job.branch
    first = job.data.sources[: branch.sources] if branch else job.data.first_sources
    sources = {source.key: source for source in first}
    for key in training_sources(spec):
        if key not in sources:
            sources[key] = (own.get(key) or prepared[key]).model_copy(update={"later": True})
    data = job.data.model_copy(update={"sources": list(sources.values())})
    resolve = partial(_resolved, job, data)
    training = branched(spec, branch, resolve) if branch else resolve(spec)
    training = training.model_copy(update={"mixes": _mixes(spec, data, branch)})
    return job.model_copy(update={"data": data, "training": training})


def _resolved(job: ResolvedJob, data: PreparedData, spec: JobSpec) -> ResolvedTraining:
    """An epoch is that of `spec.data.sources`, which in a branch need not be the first."""
    by_key = {source.key: source for source in data.sources}
    named = [
        by_key[key].model_copy(update={"later": False, "weight": each.source.weight})
        for key, each in mixes_of(spec)[0].items()
    ]
    data = data.model_copy(update={"sources": named})
    sample_tokens = None if spec.objective == "pretrain" else mean_sample_tokens(data)
    return resolve_training(spec, job.model, data.samples, sample_tokens)


def branched(
    spec: JobSpec, branch: Branch, resolve: Callable[[JobSpec], ResolvedTraining]
) -> ResolvedTraining:
    """The parent's past, and then what the spec says of each later step."""
    given, past = spec.training, branch.training
    base = {"learning_rate": past.learning_rate, "global_batch_size": past.global_batch_size}
    warmup = past.warmup_steps if given.schedule.warmup_steps is None else None
    schedule = given.schedule.model_copy(update={} if warmup is None else {"warmup_steps": warmup})
    inherited = {name: getattr(given, name) or value for name, value in base.items()}
    plain = given.model_copy(update={**inherited, "schedule": schedule, "phases": []})
    alone = resolve(spec.model_copy(update={"training": plain}))

    phases = sorted(given.phases, key=lambda phase: phase.from_step)
    earlier = [given, *(phase for phase in phases if phase.from_step <= branch.step)]
    settings = {name: v for each in earlier for name in base if (v := getattr(each, name))}
    bridge = TrainingPhase.model_construct(from_step=branch.step + 1, **settings)
    phases = [*past.phases, bridge, *(phase for phase in phases if phase.from_step > branch.step)]
    samples_a_step = None if given.steps else alone.global_batch_size
    training = with_phases(alone.model_copy(update=base), phases, samples_a_step)
    if training.steps <= branch.step:
        raise InputError(
            f"spec.training: the run ends at step {training.steps:,}, and model.fromCheckpoint "
            f"starts it after step {branch.step:,}. A branch's length includes its parent's steps"
        )
    return training


def _mixes(spec: JobSpec, data: PreparedData, branch: Branch | None) -> dict[int, dict[int, float]]:
    """A phase that names the mix in force leaves it running."""
    sizes = [source.samples(data.sequence_length) for source in data.sources]
    places = {source.key: place for place, source in enumerate(data.sources)}
    changed = dict(branch.training.mixes) if branch else {}
    current = changed[max(changed)] if changed else _first_mix(data)
    first_step = branch.step + 1 if branch else 0
    for step, mix in {max(at, first_step): mix for at, mix in mixes_of(spec).items()}.items():
        weights = {places[k]: each.source.weight or sizes[places[k]] for k, each in mix.items()}
        if weights != current:
            current = changed[step] = weights
    return changed


def _first_mix(data: PreparedData) -> dict[int, float]:
    sizes = [source.samples(data.sequence_length) for source in data.sources]
    return dict(enumerate(first_weights(data.sources, sizes)))


def first_changed_step(old: ResolvedJob, new: ResolvedJob) -> int | None:
    """The first at which two courses of one job differ in their samples or their rate."""
    lengths = {old.training.steps, new.training.steps}
    turns = {max(step, old.first_step) for job in (old, new) for step in _turns(job.training)}
    for step in sorted(turn for turn in turns if turn <= min(lengths)):
        if _bearing(old, step) != _bearing(new, step):
            return step
    return min(lengths) + 1 if len(lengths) > 1 else None


def _turns(training: ResolvedTraining) -> list[int]:
    """Between two of these steps, each follows from the one before."""
    after = [0, training.warmup_steps, *training.decays()]
    return [*(step + 1 for step in after), *(p.from_step for p in training.phases), *training.mixes]


def _bearing(job: ResolvedJob, step: int) -> list[Any]:
    training = job.training
    mix = in_force_at(step, {0: {}} | training.mixes)
    bearing: list[Any] = [
        training.learning_rate_at(step),
        training.batch_at(step),
        training.batch_size_at(step),
        {(place, job.data.sources[place].key): weight for place, weight in mix.items()},
    ]
    if training.schedule.type == "cosine" and step > training.warmup_steps:
        # The rates of its first steps may round alike.
        length = training.budget.batches if training.budget else training.steps
        bearing += [length, training.schedule.final_factor]
    return bearing
