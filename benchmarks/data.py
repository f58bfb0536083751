"""Speed of tokenising text and of reading batches.

    python benchmarks/data.py TEXT [--tokenizer PATH]

TEXT is a file, folder or glob. The 2T-token corpus that is read last has 8,000 shards, all links
to one real shard, so its figures are those of a warm page cache.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from outlast_api.job import PretrainSpec
from outlast_core.data.batches import open_batches
from outlast_core.data.megatron import index_bytes
from outlast_core.data.prepared import PreparedData
from outlast_core.machine import cores
from outlast_corpus.prepare import prepare_data

SHARDS, SHARD_TOKENS, SOURCES = 8000, 250_000_000, 8
VOCAB, LENGTH, BATCH, ROWS = 50_000, 4096, 4608, 72


def prepare(output: Path, source: str, tokenizer: str | None) -> PreparedData:
    shape = {"layers": 1, "hiddenSize": 8, "heads": 1, "vocabSize": None if tokenizer else VOCAB}
    spec = {
        "model": {"shape": shape, "tokenizer": tokenizer},
        "data": {"sources": [{"uri": source}], "sequenceLength": LENGTH},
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


def huge_corpus(folder: Path) -> PreparedData:
    random = np.random.default_rng(0)
    block = random.integers(0, VOCAB, SHARD_TOKENS // 100, dtype="<u2")
    with open(folder / "real.bin", "wb") as file:
        for _ in range(100):
            block.tofile(file)
    ends = np.unique(random.integers(1, SHARD_TOKENS, SHARD_TOKENS // 700))
    lengths = np.diff(ends, prepend=0, append=SHARD_TOKENS)
    (folder / "real.idx").write_bytes(index_bytes(lengths, block.dtype))
    real = prepare(folder / "output", str(folder / "real"), None).sources[0]
    shards = []
    for number in range(SHARDS):
        for extension in "bin", "idx":
            os.link(folder / f"real.{extension}", folder / f"{number}.{extension}")
        shards.append(real.shards[0].model_copy(update={"prefix": str(folder / str(number))}))
    sources = [real.model_copy(update={"shards": shards[n::SOURCES]}) for n in range(SOURCES)]
    return PreparedData(sequence_length=LENGTH, sources=sources)


def time_reading(data: PreparedData, masked: bool) -> None:
    record = data.model_copy(update={"mask_between_documents": masked}).model_dump_json()
    started = time.perf_counter()
    reader = open_batches(
        PreparedData.model_validate_json(record),
        "",
        seed=0,
        global_batch_size=BATCH,
        vocab_size=VOCAB,
        validation_samples=0,
    )
    reader.training(100_000, range(ROWS))
    ready = time.perf_counter()
    steps = range(100_001, 100_101)
    for step in steps:
        reader.training(step, range(ROWS))
    rate = len(steps) * ROWS * LENGTH / (time.perf_counter() - ready)
    print(
        f"read 2T tokens{', masked' if masked else ''}: record of {len(record) / 1e6:.1f} MB, "
        f"first rows of step 100,000 in {ready - started:.2f} s, then {rate / 1e6:.1f}M a second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--tokenizer", help="a tokenizer.json, to time beside `bytes`")
    arguments = parser.parse_args()
    print(f"{cores()} cores")
    with tempfile.TemporaryDirectory() as scratch:
        for number, tokenizer in enumerate(filter(None, ["bytes", arguments.tokenizer])):
            time_tokenising(Path(scratch, f"text-{number}"), arguments.text, tokenizer)
        data = huge_corpus(Path(scratch))
        for masked in False, True:
            time_reading(data, masked)


if __name__ == "__main__":
    main()
