"""Small jobs and files for the data tests."""

import json
import struct

import numpy as np

from outlast_api.job import PretrainSpec
from outlast_core.data.batches import open_batches
from outlast_core.storage import read
from outlast_corpus.prepare import prepare_data

END = 256
SHAPE = {"layers": 1, "hiddenSize": 8, "heads": 1}
DOCUMENTS = [
    "The first document.\nIt has two lines.\n",
    "第二篇：中文，还有 emoji 🙂。",
    "def f(x):\n    return  x   +\t1",
    'Quotes " and \\ and <|endoftext|> and \u2028 stay text.',
]


def spec(output, *sources, model=None, validation=(), length=8, **data):
    def listed(given):
        entries = [entry if isinstance(entry, dict) else {"uri": entry} for entry in given]
        return [{**entry, "uri": str(entry["uri"])} for entry in entries]

    data = {"sources": listed(sources), "validation": listed(validation), **data}
    return PretrainSpec.model_validate(
        {
            "model": model or {"preset": "tiny"},
            "data": {"sequenceLength": length, **data},
            "training": {"steps": 1},
            "output": str(output),
        }
    )


def prepare(output, *sources, **options):
    return prepare_data(spec(output, *sources, **options), lambda message: None)


def with_vocab(size):
    return {"shape": {**SHAPE, "vocabSize": size}}


def batches(data, output, *, seed=0, size=4, vocab=2**20, held_out=4):
    return open_batches(
        data,
        str(output),
        seed=seed,
        global_batch_size=size,
        vocab_size=vocab,
        validation_samples=held_out,
    )


def stored_tokens(data, output, source=0):
    tokens = []
    for shard in data.sources[source].shards:
        width = shard.bin.size // shard.tokens
        tokens += np.frombuffer(read(shard.files(str(output))[0][0]), f"<u{width}").tolist()
    return tokens


def byte_tokens(documents):
    return [token for document in documents for token in (*document.encode(), END)]


def json_lines(documents, key="text"):
    records = ({"id": number, key: text} for number, text in enumerate(documents))
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def megatron_files(documents, code=8):
    """The .bin and .idx of documents that are lists of sequences, packed value by value."""
    letter = {1: "B", 2: "b", 3: "h", 4: "i", 5: "q", 8: "H"}[code]
    content, lengths, offsets, starts = bytearray(), [], [], [0]
    for document in documents:
        for sequence in document:
            lengths.append(len(sequence))
            offsets.append(len(content))
            content += struct.pack(f"<{len(sequence)}{letter}", *sequence)
        starts.append(len(lengths))
    index = b"MMIDIDX\x00\x00" + (1).to_bytes(8, "little") + bytes([code])
    index += len(lengths).to_bytes(8, "little") + len(starts).to_bytes(8, "little")
    index += b"".join(length.to_bytes(4, "little") for length in lengths)
    index += b"".join(value.to_bytes(8, "little") for value in offsets + starts)
    return bytes(content), index


def put_shard(prefix, documents, code=8):
    content, index = megatron_files(documents, code)
    put(prefix.with_name(f"{prefix.name}.bin"), content)
    put(prefix.with_name(f"{prefix.name}.idx"), index)
    return prefix
