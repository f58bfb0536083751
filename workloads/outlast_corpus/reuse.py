"""Copies a part's tokens from an earlier job's output, once they have proved to be the same."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

from outlast_core import storage
from outlast_core.data import files
from outlast_core.data.changes import changed
from outlast_core.data.prepared import Part, Shard, Version
from outlast_corpus.parts import PartJob, work_so_far
from outlast_corpus.token_cache import TROUBLES, TokenCache

# A store that serves a folder may give the files that it found there no ETag, or one of zeros.
_ETAG_OF_CONTENT = re.compile(r"(?!0{32})[0-9a-f]{32}(-\d+)?")


def reuse_part(job: PartJob, output: str, notes: TokenCache) -> Part | None:
    """The whole part, if this output or another has it."""
    record = storage.join(output, job.record)
    if (own := work_so_far(record, output)).complete:
        return own
    digest_now = cache(partial(_digest, job))
    for holder, part in notes.holders(job):
        with suppress(*TROUBLES):
            # A file can be rewritten and keep its time, but not its ETag.
            doubtful = (uri for uri, version in job.files.items() if not _has_etag(uri, version))
            if not part.complete or part.files.keys() != job.files.keys():
                continue
            if any(digest_now(uri) != part.files[uri].digest for uri in doubtful):
                continue
            shards = [_copy_shard(job, n, s, holder, output) for n, s in enumerate(part.shards)]
            copy = part.model_copy(update={"shards": shards, "reused": True})
            storage.write(record, copy.model_dump_json().encode())
            notes.note(job)
            return copy
    return None


def offer_part(job: PartJob, notes: TokenCache) -> None:
    """Unless a file was replaced after it was listed: the tokens may then be of other text."""
    with suppress(*TROUBLES), ThreadPoolExecutor(files.CONCURRENT_READS) as pool:
        if list(pool.map(files.current_version, job.files)) == list(job.files.values()):
            notes.note(job)


def _has_etag(uri: str, version: Version) -> bool:
    return uri.startswith(("s3://", "s3a://")) and bool(_ETAG_OF_CONTENT.fullmatch(version.stamp))


def _digest(job: PartJob, uri: str) -> str:
    digest = files.new_hash()
    for block in job.until_cancelled(files.blocks(uri)):
        digest.update(block)
    return digest.hexdigest()


def _copy_shard(job: PartJob, number: int, shard: Shard, holder: str, output: str) -> Shard:
    name = job.shard_prefix(number)
    versions = {
        kind: copy_recorded(
            f"{holder}/{name}.{kind}",
            storage.join(output, f"{name}.{kind}"),
            version,
            job.until_cancelled,
        )
        for kind, version in (("bin", shard.bin), ("idx", shard.idx))
    }
    job.tokens += shard.tokens
    return shard.model_copy(update={"prefix": name, **versions})


def copy_recorded(
    source: str,
    target: str,
    recorded: Version,
    watched: Callable[[Iterator[bytes]], Iterator[bytes]] = iter,
) -> Version:
    """Never a hard link, through which damage to the other output would reach this one."""
    if not (_has_etag(source, recorded) and _copied_by_the_store(source, target, recorded)):
        digest = files.new_hash()
        with storage.writing(target) as copy:
            for block in watched(files.blocks(source)):
                digest.update(block)
                copy.write(block)
            if digest.hexdigest() != recorded.digest:
                raise changed(source)
    return files.current_version(target).model_copy(update={"digest": recorded.digest})


def _copied_by_the_store(source: str, target: str, recorded: Version) -> bool:
    def is_intact() -> bool:
        found = files.current_version(source)
        return (found.size, found.stamp) == (recorded.size, recorded.stamp)

    if not (storage.in_one_store(source, target) and is_intact()):
        return False
    try:
        storage.copy_within(source, target)
    except storage.StoreUnavailableError:
        # Not every store copies, or copies between buckets.
        return False
    return is_intact()
