"""Runs the parts of a job's text on all cores, except those that an earlier job has tokenised."""

from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any

from outlast_core.data.prepared import Part
from outlast_core.machine import cores
from outlast_corpus.encoding import Encoded
from outlast_corpus.parts import PartJob, tokenise_part
from outlast_corpus.reuse import offer_part, reuse_part
from outlast_corpus.token_cache import TokenCache

_READERS = 8
# Chunks encoded at once. `tokenizers` spreads each over all cores, so more would only cost memory.
_MOST_ENCODERS = 16
_REPORT_SECONDS = 2.0


def tokenise(
    jobs: list[PartJob],
    encode: Callable[[list[Any]], Encoded],
    output: str,
    cache: TokenCache,
    progress: Callable[[str], None],
    threads: int | None = None,
) -> dict[str, Part]:
    """Each job's part, by its name. Threads suffice: `tokenizers` releases the interpreter."""
    # Two sources may name the same files.
    jobs = list({job.name: job for job in reversed(jobs)}.values())[::-1]
    workers = min(threads or cores(), _MOST_ENCODERS)
    readers, encoders = ThreadPoolExecutor(_READERS), ThreadPoolExecutor(workers)

    def submit(chunk: list[Any]) -> Future[Encoded]:
        return encoders.submit(encode, chunk)

    def make(job: PartJob) -> Part:
        part = tokenise_part(job, output, submit, workers)
        offer_part(job, cache)
        return part

    try:
        found = _results(
            {job.name: readers.submit(reuse_part, job, output, cache) for job in jobs},
            lambda: progress(f"Looking for earlier jobs' tokens: {_tokens(jobs):,} copied"),
        )
        parts = {name: part for name, part in found.items() if part}
        if reused := reused_tokens(parts):
            progress(f"Reused {reused:,} tokens that an earlier job made")
        if left := [job for job in jobs if job.name not in parts]:
            size, count = sum(job.size for job in left), sum(len(job.files) for job in left)
            progress(f"Tokenising {size / 1e6:,.1f} MB in {count:,} files")
            parts |= _results(
                {job.name: readers.submit(make, job) for job in left},
                lambda: progress(_share_read(left)),
            )
        if cache.trouble:
            progress(cache.trouble)
        return parts
    finally:
        for job in jobs:
            job.cancelled = True
        encoders.shutdown(wait=False, cancel_futures=True)
        readers.shutdown(cancel_futures=True)
        encoders.shutdown()


def reused_tokens(parts: dict[str, Part]) -> int:
    return sum(shard.tokens for part in parts.values() if part.reused for shard in part.shards)


def _results[T](futures: dict[str, Future[T]], report: Callable[[], None]) -> dict[str, T]:
    while True:
        done, running = wait(futures.values(), _REPORT_SECONDS, FIRST_EXCEPTION)
        results = {name: future.result() for name, future in futures.items() if future in done}
        if not running:
            return results
        report()


def _tokens(jobs: list[PartJob]) -> int:
    return sum(job.tokens for job in jobs)


def _share_read(jobs: list[PartJob]) -> str:
    share = sum(job.bytes_read for job in jobs) / max(sum(job.size for job in jobs), 1)
    return f"Tokenising: {share:.0%} read, {_tokens(jobs):,} tokens"
