"""The weights in another job's output."""

from typing import NamedTuple

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.output.checks import is_complete
from outlast_core.output.log import CheckpointId, RunLog
from outlast_core.planning.resolved import ResolvedJob


class Saved(NamedTuple):
    output: str
    job: ResolvedJob
    checkpoint: CheckpointId


def finished_model(output: str) -> str:
    """Not the newest checkpoint of an unfinished job: the result would depend on the moment."""
    log = RunLog(output)
    if is_complete(log):
        return storage.join(output, "model")
    problem = "has lost its model/" if log.finished else "has not finished"
    other = f", or name {max(log.checkpoints).uri(output)}" if log.checkpoints else ""
    raise InputError(f"the job in {output} {problem}; run it to its end{other}")


def find_checkpoint(uri: str, step: int | None = None) -> Saved:
    """The checkpoint at `uri`; of an output, that of `step`, or else the newest."""
    folder, _, name = uri.rstrip("/").rpartition("/")
    named = CheckpointId.parse(name)
    output = (folder.rpartition("/")[0] or ".") if named else uri
    log = RunLog(output)
    if not log.creation:
        raise InputError(f"{uri} is neither a job's output nor a checkpoint in one")
    known = [*log.checkpoints, *(log.set_aside if named else ())]
    fitting = [c for c in known if named in (None, c) and step in (None, c.step)]
    if not fitting:
        wanted = name if step is None and named else "yet" if step is None else f"of step {step}"
        kept = ", ".join(checkpoint.name for checkpoint in log.checkpoints)
        raise InputError(f"{output} has no checkpoint {wanted}" + (kept and f"; it has {kept}"))
    return Saved(output, log.job, max(fitting))


def stop_ids_of(job: ResolvedJob) -> list[int]:
    tokenizer = job.data.tokenizer
    return (tokenizer.stop_ids or [tokenizer.end_id]) if tokenizer else []
