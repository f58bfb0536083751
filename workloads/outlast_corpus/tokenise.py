"""Runs the parts of a job's text on all cores."""

from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any

from outlast_core.data.prepared import Part
from outlast_core.machine import cores
from outlast_corpus.encoding import Encoded
from outlast_corpus.parts import PartJob, tokenise_part

_READERS = 8
# Chunks encoded at once. `tokenizers` spreads each over all cores, so more would only cost memory.
_MOST_ENCODERS = 16
_REPORT_SECONDS = 2.0


def tokenise(
    jobs: list[PartJob],
    encode: Callable[[list[Any]], Encoded],
    output: str,
    progress: Callable[[str], None],
) -> dict[str, Part]:
    """Each job's part, by its name. Threads suffice: `tokenizers` releases the interpreter."""
    # Two sources may name the same files.
    jobs = list({job.name: job for job in reversed(jobs)}.values())[::-1]
    size, workers = sum(job.size for job in jobs), min(cores(), _MOST_ENCODERS)
    readers, encoders = ThreadPoolExecutor(_READERS), ThreadPoolExecutor(workers)

    def submit(chunk: list[Any]) -> Future[Encoded]:
        return encoders.submit(encode, chunk)

    progress(f"Tokenising {size / 1e6:,.1f} MB in {sum(len(job.files) for job in jobs):,} files")
    try:
        futures = {
            job.name: readers.submit(tokenise_part, job, output, submit, workers) for job in jobs
        }
        while True:
            done, running = wait(futures.values(), _REPORT_SECONDS, FIRST_EXCEPTION)
            parts = {name: future.result() for name, future in futures.items() if future in done}
            if not running:
                return parts
            share = sum(job.bytes_read for job in jobs) / max(size, 1)
            progress(f"Tokenising: {share:.0%} read, {sum(job.tokens for job in jobs):,} tokens")
    finally:
        for job in jobs:
            job.cancelled = True
        encoders.shutdown(wait=False, cancel_futures=True)
        readers.shutdown(cancel_futures=True)
        encoders.shutdown()
