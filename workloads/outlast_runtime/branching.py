"""A branch's first start. It copies all that it needs, so its parent may then be deleted."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pydantic.alias_generators import to_camel

from outlast_api.errors import InputError
from outlast_api.job import JobSpec, kind_of
from outlast_api.model_spec import CheckpointReference
from outlast_core import storage
from outlast_core.data.files import CONCURRENT_READS, blaming
from outlast_core.data.prepared import PreparedSource, Shard
from outlast_core.output.log import CheckpointId, Commit, RunLog
from outlast_core.output.manifest import (
    MANIFEST_NAME,
    CheckpointDamagedError,
    rank_file_name,
    read_manifest,
)
from outlast_core.planning.course import on_course
from outlast_core.planning.origin import BRANCH_FIELD, branch_point, parent_job
from outlast_core.planning.resolve import check_given_model
from outlast_core.planning.resolved import Branch, ResolvedJob
from outlast_core.planning.source_keys import named, training_sources
from outlast_corpus.further import prepare_further
from outlast_corpus.job_tokenizer import check_room_for_tokenizer, write_tokenizer
from outlast_corpus.reuse import copy_recorded
from outlast_corpus.sources import Progress


def branch_job(spec: JobSpec, point: CheckpointReference, progress: Progress) -> ResolvedJob:
    """Writes the output's tokens and tokenizer."""
    parent, checkpoint = branch_point(point)
    job = parent_job(parent, checkpoint)
    _check_inheritance(spec, parent, job)
    theirs = {source.key: source for source in (*job.data.validation, *job.data.sources)}
    held_out = named("spec.data.validation", spec.data.validation)
    wanted = {k: each for k, each in (held_out | training_sources(spec)).items() if k not in theirs}
    known = theirs | prepare_further(wanted, spec, job, parent.output, progress)
    job = on_course(spec, job, known)
    validation = [
        known[key].model_copy(update={"field": path, "weight": source.weight, "later": False})
        for key, (path, source) in held_out.items()
    ]

    def own(source: PreparedSource) -> PreparedSource:
        if source.key in wanted:
            return source
        progress(f"Copying the tokens of {source.name or source.field} from {parent.output}")
        return _copy_source(source, parent.output, spec.output)

    with blaming(BRANCH_FIELD):
        folder = storage.join(parent.output, "tokenizer")
        names = job.data.tokenizer_digests or storage.names(folder)
        tokenizer = {name: storage.read(f"{folder}/{name}") for name in names}
        check_room_for_tokenizer(tokenizer, spec.output)
        write_tokenizer(tokenizer, spec.output)
        data = {
            "sources": list(map(own, job.data.sources)),
            "validation": list(map(own, validation)),
            "mask_between_documents": spec.data.mask_between_documents,
            "reused_tokens": 0,
        }
    return job.model_copy(update={"data": job.data.model_copy(update=data)})


def copy_checkpoint(log: RunLog, branch: Branch, progress: Progress) -> None:
    """Pinned, since no rollback can go back any further."""
    own = CheckpointId(0, 0, branch.step)
    target = own.uri(log.output)
    try:
        sizes = [file.size for file in read_manifest(branch.checkpoint).files]
    except CheckpointDamagedError as error:
        raise InputError(f"{BRANCH_FIELD}: {error}") from None
    with blaming(BRANCH_FIELD), ThreadPoolExecutor(CONCURRENT_READS) as pool:
        names = [*map(rank_file_name, range(len(sizes))), MANIFEST_NAME]
        places = ([f"{folder}/{name}" for name in names] for folder in (branch.checkpoint, target))
        for done, _ in enumerate(pool.map(storage.copy, *places), start=1):
            progress(f"Copying {branch.checkpoint}: {done:,} of {len(names):,} files")
    log.append(Commit(checkpoint=own, retired=[], size=sum(sizes), pinned=True))


def _check_inheritance(spec: JobSpec, parent: RunLog, job: ResolvedJob) -> None:
    assert job.branch
    where = f"the job in {parent.output}"
    instead = f"or take only its weights, with spec.model.weights: {job.branch.checkpoint}"
    if spec.objective != job.objective:
        raise InputError(f"kind: {where} is a {kind_of(parent.spec)}; use that kind, {instead}")
    for field, ours, theirs in (
        ("data.sequenceLength", spec.data.sequence_length, job.data.sequence_length),
        ("training.seed", spec.training.seed, job.training.seed),
    ):
        if ours != theirs:
            raise InputError(
                f"spec.{field}: is {ours}, and the data position of {where} holds only for "
                f"{theirs}; give that, {instead}"
            )
    for name in "tokenizer", "end_token", "chat_template":
        if getattr(spec.model, name) not in (None, getattr(job.branch.model, name)):
            raise InputError(f"spec.model.{to_camel(name)}: comes with the checkpoint; remove it")
    check_given_model(spec, job.model)


def _copy_source(source: PreparedSource, parent: str, output: str) -> PreparedSource:
    with ThreadPoolExecutor(CONCURRENT_READS) as pool:
        shards = list(pool.map(partial(_copy_shard, parent, output), source.shards))
        places = ([storage.join(root, name) for name in source.parts] for root in (parent, output))
        list(pool.map(storage.copy, *places))
    return source.model_copy(update={"shards": shards})


def _copy_shard(parent: str, output: str, shard: Shard) -> Shard:
    if not shard.is_own:
        return shard
    pairs = zip(shard.files(parent), shard.files(output), strict=True)
    bin, idx = (copy_recorded(source, target, version) for (source, version), (target, _) in pairs)
    return shard.model_copy(update={"bin": bin, "idx": idx})
