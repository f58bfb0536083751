"""What must hold of an output before a job writes to it, or a command reads it."""

import os
import uuid

from outlast_api.errors import InputError
from outlast_api.job import JobSpec
from outlast_core import storage
from outlast_core.output.log import Creation, RunLog
from outlast_core.planning.identity import fixed_difference

_RESULT_FOLDERS = ("checkpoints", "history", "model", "reference")


def check_is_output(output: str) -> None:
    files, path = storage.locate(output)
    with storage.reaching(output):
        if storage.is_local(output) and files.isfile(path):
            why = "it is a file"
        elif storage.names(storage.join(output, "log")):
            return
        else:
            why = "it has no log/" if files.exists(path) else "it does not exist"
    raise InputError(f"{output} is not a job's output: {why}")


def check_same_job(log: RunLog, spec: JobSpec, checkpoint_seen: int | None = None) -> None:
    """Refuses an output that holds another job. `check_edit` judges the rest of `training`."""
    if log.creation:
        if difference := fixed_difference(log.spec, _as_at_first(spec, log.creation)):
            raise InputError(
                f"spec.output: {log.output} holds another job. {difference.rstrip('.')}. "
                "Choose another output, or undo the change."
            )
    elif taken := [
        name for name in _RESULT_FOLDERS if storage.names(storage.join(log.output, name))
    ]:
        raise InputError(
            f"spec.output: {log.output} already holds {taken[0]}/, but no job's log. "
            "Choose another output."
        )
    if checkpoint_seen and not (log.checkpoints or log.rollback or log.cuts):
        raise InputError(
            f"spec.output: {log.output} had a checkpoint of step {checkpoint_seen} and now has "
            "none. Restore it; a job never starts again from step 0 by itself."
        )


def _as_at_first(spec: JobSpec, creation: Creation) -> JobSpec:
    """Once the parent's resource is gone, its output may stand for it."""
    if not creation.parent or (spec.model.weights or "").rstrip("/") != creation.parent.output:
        return spec
    model = spec.model.model_copy(
        update={"weights": None, "from_job": creation.spec.model.from_job}
    )
    return spec.model_copy(update={"model": model})


def is_complete(log: RunLog) -> bool:
    """A finished job whose model was deleted is not: it exports that again."""
    return log.finished and "config.json" in storage.names(storage.join(log.output, "model"))


def check_writable(output: str) -> None:
    """Also checks that the store refuses a second create, on which the log's safety rests."""
    for name in _RESULT_FOLDERS if storage.is_local(output) else ():
        if os.path.isfile(path := storage.join(output, name)):
            raise InputError(f"spec.output: {path} is a file, and the job needs a folder there")
    probe = storage.join(output, f".probe-{uuid.uuid4().hex}")
    try:
        storage.create(probe, b"first")
    except FileNotFoundError as error:
        raise InputError(f"spec.output: cannot write to {output}: {error}") from None
    try:
        overwritten = storage.create(probe, b"second")
    finally:
        storage.remove(probe)
    if overwritten:
        raise InputError(
            f"spec.output: the store of {output} ignores conditional writes (If-None-Match), "
            "so two writers could overwrite each other. Use a store that supports them."
        )
