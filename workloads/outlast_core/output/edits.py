"""Edits of `spec.training` for a job that has started. Its past must stay what the spec says."""

import shlex

from pydantic.alias_generators import to_camel

from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_core.data.prepared import PreparedSource
from outlast_core.output.entries import Addition, Revision
from outlast_core.output.history import read_history
from outlast_core.output.log import RunLog
from outlast_core.planning.course import first_changed_step, on_course
from outlast_core.planning.identity import DEFAULTED, defining, first_difference
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.planning.source_keys import NamedSources, training_sources


def is_edited(log: RunLog, spec: JobSpec) -> bool:
    return bool(defining(log.spec)["training"] != defining(spec)["training"])


def new_sources(log: RunLog, spec: JobSpec) -> NamedSources:
    own = {source.key for source in log.course.data.sources}
    return {key: each for key, each in training_sources(spec).items() if key not in own}


def add_sources(log: RunLog, prepared: dict[str, PreparedSource]) -> None:
    """A head at work is not disturbed, so this may be done well ahead of the edit."""
    later = (source.model_copy(update={"later": True}) for source in prepared.values())
    if unknown := [source for source in later if source != log.added.get(source.key)]:
        log.append(Addition(sources=unknown))


def edited_course(log: RunLog, spec: JobSpec) -> ResolvedJob:
    if not is_edited(log, spec):
        return log.course
    for key, (path, source) in new_sources(log, spec).items():
        if key not in log.added:
            raise InputError(f"{path}: {source.uri} is not prepared: run `outlast prepare` first")
    return on_course(spec, log.course, log.added)


def current_step(log: RunLog) -> int:
    rows = read_history(log.output, log.saved_step, log.cuts)
    return max(log.saved_step, log.course.first_step - 1, rows[-1]["step"] if rows else 0)


def check_edit(log: RunLog, spec: JobSpec, edited_at: int | None = None) -> None:
    """Reads no data. `edited_at` is the step that the job showed when the edit was accepted."""
    if not (log.creation and is_edited(log, spec)):
        return
    # Where a source first comes in does not depend on its size.
    blanks = {key: PreparedSource(field="", key=key, shards=[]) for key in new_sources(log, spec)}
    old, new = log.course, on_course(spec, log.course, blanks)
    _check_defaults(old, new, DEFAULTED, log)
    if (step := first_changed_step(old, new)) is None:
        return
    reached = current_step(log)
    if log.finished or step <= (reached if edited_at is None else min(reached, edited_at)):
        if spec.training.schedule.warmup_steps is None and not old.branch:
            _check_defaults(old, new, ("warmup_steps",), log)
        raise _refusal(log, spec, step, reached)


def record_edit(log: RunLog, spec: JobSpec) -> str | None:
    """After `check_edit`, for a head that is about to claim. Returns what has changed, if any.

    Steps that the job has taken since that check, and that the edit changes, are taken again.
    """
    if log.finished:
        # It may have finished since.
        check_edit(log, spec)
    if log.finished or not is_edited(log, spec):
        return None
    new = edited_course(log, spec)
    step, reached = first_changed_step(log.course, new), current_step(log)
    revision = Revision(
        given=spec.training.model_dump(mode="json"),
        training=new.training,
        sources=[source.key for source in new.data.sources],
        from_step=step or new.training.steps + 1,
    )

    def decide() -> Revision:
        # From step 0 again only if the job has never had a checkpoint to go back to.
        had_one = step and log.first_saved_step and log.first_saved_step < step
        lost = step and had_one and step <= reached and not _last_kept_before(log, step)
        if step and (log.finished or lost):
            raise _refusal(log, spec, step, current_step(log))
        return revision

    log.append_decided(decide)
    if step is None:
        return "spec.training has changed, but no step's samples or rate"
    again = f", which the job had passed; going back to step {log.saved_step:,}"
    return f"spec.training has changed from step {step:,} on{again if step <= reached else ''}"


def _check_defaults(
    old: ResolvedJob, new: ResolvedJob, names: tuple[str, ...], log: RunLog
) -> None:
    for name in names:
        if (was := getattr(old.training, name)) != (now := getattr(new.training, name)):
            field = "schedule.warmupSteps" if name == "warmup_steps" else to_camel(name)
            raise InputError(
                f"spec.training.{field}: it would be {now}, and the job in {log.output} started "
                f"with {was}. Set it to {was}; a phase can change a rate or a batch size later on"
            )


def _last_kept_before(log: RunLog, step: int) -> int:
    return max((c.step for c in log.checkpoints if c.step < step), default=0)


def _refusal(log: RunLog, spec: JobSpec, step: int, reached: int) -> InputError:
    edited = log.spec.model_copy(update={"training": spec.training})
    what = str(first_difference(log.spec, edited)).removesuffix(" when the job started")
    state = "has finished" if log.finished else f"has reached step {reached:,}"
    problem = f"{what}. That changes step {step:,}, and the job in {log.output} {state}."
    if not (kept := _last_kept_before(log, step)):
        return InputError(
            f"{problem} No checkpoint from before that step is left to rewind to or branch from. "
            "Undo the change, or choose another output."
        )
    return InputError(
        f"{problem} Undo the change, or do one of these:\n"
        f"  Rewind, and then edit: outlast rewind {shlex.quote(log.output)} --step {kept}\n"
        "  Branch, in a job with another output: "
        f"model: {{fromCheckpoint: {{output: {log.output}, step: {kept}}}}}"
    )
