"""Speed of tokenising text and of reading batches.

    python benchmarks/data.py [TEXT] [--tokenizer PATH] [--corpus SHARDS SOURCES LENGTH]

TEXT is a file, folder or glob. The corpora of 2T tokens that are read last are links to three real
shards. So they are read from the page cache, or from the disk with the cache emptied for each step.
"""

import argparse
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable
from itertools import cycle, islice, starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outlast_api.job import PretrainSpec
from outlast_api.training_spec import TrainingPhase
from outlast_core.data.batches import open_batches
from outlast_core.data.files import blocks
from outlast_core.data.megatron import dtype_for, index_bytes
from outlast_core.data.prepared import PreparedData, PreparedSource, Shard
from outlast_core.machine import cores
from outlast_core.planning.resolved import ResolvedTraining
from outlast_corpus.prepare import prepare_data

TOKENS, VOCAB = 2 * 10**12, 102_400
STEP_TOKENS, READERS = 4608 * 4096, 64
SHARD_SIZES = 0.31, 0.96, 1.73
"""Of the mean."""
TIMED_STEPS = 10
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


class Corpus(NamedTuple):
    shards: int
    sources: int
    length: int


CORPORA = Corpus(15_000, 8, 4096), Corpus(30_011, 37, 1024), Corpus(100_003, 211, 4096)


def prepare(output: Path, source: str, tokenizer: str | None) -> PreparedData:
    shape = {"layers": 1, "hiddenSize": 8, "heads": 1, "vocabSize": None if tokenizer else VOCAB}
    spec = {
        "model": {"shape": shape, "tokenizer": tokenizer},
        "data": {"sources": [{"uri": source}], "sequenceLength": 4096},
        "training": {"steps": 1},
        "output": str(output),
        "tokenCache": str(output.with_name("cache")),
    }
    return prepare_data(PretrainSpec.model_validate(spec), lambda message: None)


def time_tokenising(folder: Path, text: str, tokenizer: str) -> None:
    for job in "first", "second":
        started = time.perf_counter()
        data = prepare(folder / job, text, tokenizer)
        tokens, seconds = data.sources[0].tokens, time.perf_counter() - started
        print(
            f"{job} job with {Path(tokenizer).name}: {tokens:,} tokens, {data.reused_tokens:,} "
            f"reused, in {seconds:.2f} s, {tokens / seconds / 1e6:.2f}M a second"
        )


def real_shard(prefix: Path, tokens: int) -> Shard:
    """Documents' lengths have a long tail, and drift through the shard."""
    random = np.random.default_rng(tokens)
    block = random.integers(0, VOCAB, 2**20).astype(dtype_for(VOCAB))
    with open(prefix.with_suffix(".bin"), "wb") as file:
        for start in range(0, tokens, len(block)):
            block[: tokens - start].tofile(file)
        os.fsync(file.fileno())
    lengths = random.lognormal(np.linspace(4.5, 6.5, tokens // 700), 1.3)
    ends = np.unique((np.cumsum(lengths) / lengths.sum() * tokens).astype(np.int64))[:-1]
    with open(prefix.with_suffix(".idx"), "wb") as file:
        file.write(index_bytes(np.diff(ends, prepend=0, append=tokens), block.dtype))
        os.fsync(file.fileno())
    return prepare(prefix.with_suffix(".output"), str(prefix), None).sources[0].shards[0]


def linked(corpus: Corpus, folder: Path) -> PreparedData:
    sizes = [round(size * TOKENS / corpus.shards) for size in SHARD_SIZES]
    (folder / "real").mkdir()
    real = [real_shard(folder / "real" / str(size), size) for size in sizes]
    shards = []
    for number, shard in enumerate(islice(cycle(real), corpus.shards)):
        for extension in "bin", "idx":
            os.symlink(f"{shard.prefix}.{extension}", f"{folder}/{number}.{extension}")
        shards.append(shard.model_copy(update={"prefix": f"{folder}/{number}"}))
    # Nearly the longest period that the mix writes out, which is its slowest start.
    shares = 1 + np.random.default_rng(0).multinomial(
        99_991 - corpus.sources, np.random.default_rng(1).dirichlet(np.ones(corpus.sources))
    )
    sources = [
        PreparedSource(field="", weight=int(share) / 1e5, shards=shards[n :: corpus.sources])
        for n, share in enumerate(shares)
    ]
    held_out = [source.model_copy(update={"shards": source.shards[:1]}) for source in sources]
    return PreparedData(sequence_length=corpus.length, sources=sources, validation=held_out)


def real_files(folder: Path) -> list[Path]:
    return [path for path in (folder / "real").iterdir() if path.suffix in (".bin", ".idx")]


def fill_page_cache(folder: Path) -> None:
    for path in real_files(folder):
        deque(blocks(str(path)), maxlen=0)


def empty_page_cache(folder: Path) -> None:
    for path in real_files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_reading(data: PreparedData, folder: Path, clock: Callable[[], float]) -> str:
    """The last replica's rows of a run's last steps, after a thousand phases."""
    batch = STEP_TOKENS // data.sequence_length
    rows, last = range(batch - batch // READERS, batch), TOKENS // STEP_TOKENS
    phases = [TrainingPhase(fromStep=100 * n, skipSteps=n) for n in range(1, 1001)]
    training = ResolvedTraining.model_construct(phases=phases)
    record = data.model_dump_json()
    fill_page_cache(folder)
    began = clock()
    data = PreparedData.model_validate_json(record)
    parsed = clock()
    reader = open_batches(
        data, "", seed=0, global_batch_size=batch, vocab_size=VOCAB, validation_samples=1024
    )
    reader.training(training.batch_at(last - 2 * TIMED_STEPS), rows)
    cells = [f"{parsed - began:.2f} s", f"{clock() - parsed:.2f} s"]
    for cold, first in (False, last - 2 * TIMED_STEPS + 1), (True, last - TIMED_STEPS + 1):
        seconds = 0.0
        for step in range(first, first + TIMED_STEPS):
            if cold:
                empty_page_cache(folder)
            began = clock()
            reader.training(training.batch_at(step), rows)
            seconds += clock() - began
        cells.append(f"{TIMED_STEPS * len(rows) * data.sequence_length / seconds / 1e6:.1f}M")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="of reading")
    parser.add_argument("--tokenizer", help="a tokenizer.json, to time beside `bytes`")
    sizes = "SHARDS", "SOURCES", "LENGTH"
    parser.add_argument("--corpus", action="append", nargs=3, type=int, metavar=sizes)
    arguments = parser.parse_args()
    print(f"{cores()} cores")
    for tokenizer in filter(None, ["bytes", arguments.tokenizer] if arguments.text else []):
        with tempfile.TemporaryDirectory() as scratch:
            time_tokenising(Path(scratch), arguments.text, tokenizer)
    print(
        "| Shards | Sources | Row | Masked | Parsing the record | First rows | Tokens/s, cached "
        "| From the disk |\n|---|---|---|---|---|---|---|---|"
    )
    for corpus in starmap(Corpus, arguments.corpus or CORPORA):
        with tempfile.TemporaryDirectory() as scratch:
            data = linked(corpus, Path(scratch))
            for masked in False, True:
                data = data.model_copy(update={"mask_between_documents": masked})
                figures = time_reading(data, Path(scratch), CLOCKS[arguments.clock])
                print("| {:,} | {} | {:,} |".format(*corpus), masked, f"| {figures} |", flush=True)


if __name__ == "__main__":
    main()
