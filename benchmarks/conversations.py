"""Times the preparation of a file of conversations or pairs, beside `datasets` with `transformers`.

    python benchmarks/conversations.py FILE.jsonl --tokenizer FOLDER [--pairs] [--copies N]

Both start from the file and a tokenizer's folder, and end with tokens and a prompt's end on disk.
The baseline does what TRL's trainers do to a data set, on one process and on every core.
"""

import argparse
import gzip
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
from transformers import AutoTokenizer

from outlast_api.job import SPECS
from outlast_core.machine import cores
from outlast_corpus.prepare import prepare_data


def outlast(file: Path, options: argparse.Namespace, folder: str) -> int:
    spec = {
        "model": {"preset": "tiny", "tokenizer": options.tokenizer},
        "data": {"sources": [{"uri": str(file)}], "sequenceLength": 2**15},
        "output": folder,
        "tokenCache": "none",
    }
    kind = SPECS["dpo" if options.pairs else "sft"]
    return prepare_data(kind.model_validate(spec), lambda message: None).samples


def baseline(processes: int | None, file: Path, options: argparse.Namespace, folder: str) -> int:
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    tokens = partial(tokenizer.apply_chat_template, return_dict=False)

    def messages(role: str, value: str | list) -> list:
        return [{"role": role, "content": value}] if isinstance(value, str) else value

    def tokenise(record: dict) -> dict:
        if "messages" in record:
            return {"ids": tokens(record["messages"])}
        prompt = messages("user", record["prompt"])
        keys = ("chosen", "rejected") if options.pairs else ("completion",)
        whole = {f"{k}_ids": tokens(prompt + messages("assistant", record[k])) for k in keys}
        return {"prompt_ids": tokens(prompt, add_generation_prompt=True), **whole}

    data = datasets.Dataset.from_json(str(file), cache_dir=folder)
    return len(data.map(tokenise, num_proc=processes, remove_columns=data.column_names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--pairs", action="store_true")
    parser.add_argument("--copies", type=int, default=1)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    content = options.file.read_bytes()
    content = gzip.decompress(content) if options.file.suffix == ".gz" else content
    arms = {
        "outlast": outlast,
        "datasets, 1 process": partial(baseline, None),
        f"datasets, {cores()} processes": partial(baseline, cores()),
    }
    for name, arm in arms.items():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "data.jsonl")
            file.write_bytes(content * options.copies)
            start, cpu = time.perf_counter(), sum(os.times()[:4])
            records = arm(file, options, f"{folder}/out")
            seconds, cpu = time.perf_counter() - start, sum(os.times()[:4]) - cpu
        print(f"{name:<24}{records:,} records in {seconds:.1f} s, {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main()
