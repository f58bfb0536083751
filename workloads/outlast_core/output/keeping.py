"""What a user does to an output's checkpoints, also while a head is at work on it."""

from collections.abc import Iterator
from contextlib import contextmanager

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.output.checks import check_is_output
from outlast_core.output.entries import Pin, Pruning, Rewind
from outlast_core.output.log import CheckpointId, RunLog
from outlast_core.output.retention import SPIKE_WINDOW_STEPS, recent_returns


def open_output(output: str, whole: bool = False) -> RunLog:
    check_is_output(output)
    log = RunLog(output, field="", whole=whole)
    if not log.creation:
        raise InputError(f"{output} is not a job's output: its log/ describes no job")
    return log


def check_takes_notes(log: RunLog) -> None:
    if not (log.takes_notes or log.finished):
        raise InputError(
            f"{log.output} was last run by an older Outlast, which would fail at this; "
            "run the job with this version first"
        )


def kept_at(log: RunLog, step: int) -> CheckpointId:
    if found := [checkpoint for checkpoint in log.checkpoints if checkpoint.step == step]:
        return max(found)
    if aside := [checkpoint for checkpoint in log.set_aside if checkpoint.step == step]:
        raise InputError(
            f"the checkpoint of step {step} in {log.output} is set aside. To go on from it, "
            "branch in a job with another output: model: {fromCheckpoint: "
            f"{{output: {log.output}, step: {step}, name: {max(aside).name}}}}}"
        )
    kept = ", ".join(map(str, sorted({checkpoint.step for checkpoint in log.checkpoints})))
    raise InputError(
        f"{log.output} has no checkpoint of step {step}" + (kept and f"; it has steps {kept}")
    )


def kept_as(log: RunLog, name: str) -> CheckpointId:
    """In force or set aside."""
    for checkpoint in *log.checkpoints, *log.set_aside:
        if checkpoint.name == name:
            return checkpoint
    raise InputError(f"{log.output} has no checkpoint {name}")


def rewind(log: RunLog, step: int) -> None:
    """A head at work stops within seconds."""
    log.append_decided(lambda: Rewind(checkpoint=kept_at(log, step)))
    log.cuts[-1].mark(log.output)


def pin(log: RunLog, which: int | CheckpointId, pinned: bool = True) -> None:
    """A step stands for its checkpoint in force, or else for those that are set aside."""
    check_takes_notes(log)

    def named() -> list[CheckpointId]:
        if isinstance(which, CheckpointId):
            return [kept_as(log, which.name)]
        aside = [checkpoint for checkpoint in log.set_aside if checkpoint.step == which]
        in_force = any(checkpoint.step == which for checkpoint in log.checkpoints)
        return aside if aside and not in_force else [kept_at(log, which)]

    log.append_decided(lambda: Pin(checkpoints=named(), pinned=pinned))


@contextmanager
def held(log: RunLog, step: int) -> Iterator[None]:
    """Keeps a checkpoint in force from retention meanwhile."""
    was_pinned = (checkpoint := kept_at(log, step)) in log.pinned
    pin(log, checkpoint)
    try:
        yield
    finally:
        pin(log, checkpoint, was_pinned)


def prunable(log: RunLog, keep: int | None) -> list[CheckpointId]:
    """Those set aside, and with `keep` all but the newest so many. Never a pinned one."""
    line = sorted(log.checkpoints)
    older = line[:-keep] if keep else []
    if not log.finished:
        # Or the next loss spike would send the job back to step 0.
        early = [c for c in line if c.step <= log.saved_step - SPIKE_WINDOW_STEPS] or line[:1]
        spares = {*early[-1:], *recent_returns(log, log.saved_step)}
        older = [checkpoint for checkpoint in older if checkpoint not in spares]
    return sorted({*older, *log.set_aside} - log.pinned)


def prune(log: RunLog, keep: int | None) -> list[CheckpointId]:
    """Returns what it has deleted. The log comes first, so a half-deleted one never counts."""
    check_takes_notes(log)
    retired = []
    if prunable(log, keep):
        retired = log.append_decided(lambda: Pruning(retired=prunable(log, keep))).retired
    # With what an interrupted pruning has left.
    stored = set(storage.names(storage.join(log.output, "checkpoints")))
    for checkpoint in log.pruned:
        if checkpoint.name in stored:
            storage.remove(checkpoint.uri(log.output))
    return retired
