"""Whether the job that `model.fromJob` names still holds the result that its child started from."""

import hashlib
import json
from typing import Any

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.prepared import Version
from outlast_core.output.entries import Creation, Parent
from outlast_core.output.log import RunLog
from outlast_core.planning.identity import defining


def parent_at(output: str) -> Parent | None:
    """None if the output holds no job."""
    log = RunLog(output)
    if not log.creation:
        return None
    facts = _facts(log, log.creation) | {"skipped batches": _skips(log)}
    inputs = {name: _digest(fact) for name, fact in facts.items()}
    return Parent(output=output.rstrip("/"), inputs=inputs)


def check_same_parent(log: RunLog, parent_output: str) -> None:
    """Refuses to pass off what came of an earlier parent as the result of today's."""
    if not (log.creation and (then := log.creation.parent)):
        return
    try:
        now = parent_at(parent_output)
    except (InputError, storage.StoreUnavailableError) as error:
        # An output that is half deleted, or closed to this job, is as good as gone.
        if isinstance(error, InputError) or error.refused:
            return
        raise
    inputs = now.inputs if now else then.inputs
    if changed := [name for name, digest in then.inputs.items() if inputs.get(name) != digest]:
        raise InputError(
            f"spec.output: {log.output} holds another job. It started from another result than "
            f"{log.creation.spec.model.from_job} now has in {parent_output}, which differs in its "
            f"{', '.join(changed)}. Choose another output, or go on with this one by replacing "
            f"spec.model.fromJob with spec.model.weights: {then.output}"
        )


def _facts(log: RunLog, creation: Creation) -> dict[str, Any]:
    """All that decides a job's result, by the name that a message gives it."""
    job = log.course
    # Without defaults, so that a field that a newer Outlast adds changes nothing.
    sections = defining(log.spec, exclude_defaults=True)
    facts = {f"spec.{name}": sections.get(name) for name in ("model", "data", "training")}
    facts["tokenizer"] = job.data.tokenizer_digests
    facts["training data"] = [
        [(_content(shard.bin), _content(shard.idx)) for shard in source.shards]
        for source in job.data.sources
    ]
    facts["starting weights"] = _origin(creation)
    if job.branch:
        facts["steps before its branch"] = job.branch.model_dump(mode="json", exclude_defaults=True)
    return facts


def _origin(creation: Creation) -> Any:
    if creation.parent:
        return creation.parent.inputs
    if weights := creation.job.weights:
        return weights.commit or {name: _content(each) for name, each in weights.versions.items()}
    return None


def _skips(log: RunLog) -> list[tuple[int, int]]:
    return [(phase.from_step, phase.skip_steps) for phase in log.skipped]


def _content(version: Version) -> str:
    return version.digest or f"{version.size} {version.stamp}"


def _digest(fact: Any) -> str:
    return hashlib.sha256(json.dumps(fact, sort_keys=True).encode()).hexdigest()[:32]
