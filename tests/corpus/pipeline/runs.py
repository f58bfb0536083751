"""Runs `outlast corpus` in this process, and reads what it wrote."""

import csv
import gzip
import json
import os
import random
import string
from pathlib import Path
from unittest.mock import patch

import fsspec

from outlast.main import app

SOURCES = "en_books", "en_speeches", "en_wiki", "math_logic", "zh_textbook", "zh_wiki"


def corpus(*arguments, workers=1):
    with patch.dict(os.environ):
        app(["corpus", *map(str, arguments), f"--workers={workers}"], standalone_mode=False)


def records(path):
    with gzip.open(path) as lines:
        return list(map(json.loads, lines))


def kept(output):
    return [each for part in sorted(Path(output).glob("*.jsonl.gz")) for each in records(part)]


def removed(output):
    lists = sorted(Path(output).glob(".removed/*.csv"))
    return [row for path in lists for row in csv.DictReader(path.read_text().splitlines())]


def results(output):
    """The bytes of every file that is not hidden."""
    fs, root = fsspec.core.url_to_fs(str(output), use_listings_cache=False)
    names = (path.removeprefix(root) for path in fs.find(root))
    return {name: fs.cat_file(root + name) for name in names if "/." not in name}


def real_documents(shared, source):
    return records(shared / f"data/pretrain/train/{source}.jsonl.gz")


def write_records(path, given):
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in given))
    return path


def sentences(seed, count=10, is_chinese=False):
    """Of twelve words each, and like no others."""
    chance = random.Random(seed)

    def sentence():
        if is_chinese:
            return "".join(chr(chance.randrange(0x4E00, 0x9000)) for _ in range(12)) + "。"
        words = ("".join(chance.choices(string.ascii_lowercase, k=5)) for _ in range(12))
        return " ".join(words).capitalize() + "."

    return ("" if is_chinese else " ").join(sentence() for _ in range(count))


def with_copies(count):
    """Texts of which some are copies, some nearly so, and some hold a passage of another."""
    chance, texts = random.Random(0), []
    for seed in range(count):
        earlier = chance.choice(texts) if texts else ""
        fresh = sentences(seed, 8, is_chinese=seed % 2)
        texts.append(
            chance.choice([fresh, fresh, earlier, f"{earlier} x", f"{earlier[:400]}\n{fresh}"])
        )
    return texts
