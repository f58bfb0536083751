import gzip
import json
import os
import re
import signal
import subprocess
import sys
import tracemalloc

import pytest

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data import stream
from outlast_core.data.changes import check_unchanged
from outlast_corpus import encoding, parts, tokenise, user_shards
from outlast_corpus.prepare import prepare_data
from tests.corpus.jobs import (
    DOCUMENTS,
    batches,
    byte_tokens,
    json_lines,
    megatron_files,
    prepare,
    put,
    put_shard,
    spec,
    stored_tokens,
    with_vocab,
)

MANY = [f"document {number} " * (1 + number % 7) for number in range(300)]


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(parts, "SHARD_TOKENS", 2000)


def test_the_shards_written_are_megatron_files(tmp_path):
    data = prepare(tmp_path / "out", put(tmp_path / "a.jsonl", json_lines(DOCUMENTS)))
    (shard,) = data.sources[0].shards
    written = tuple(storage.read(uri) for uri, _ in shard.files(str(tmp_path / "out")))
    assert written == megatron_files([[byte_tokens([text])] for text in DOCUMENTS])


@pytest.mark.parametrize("code", [1, 2, 3, 4, 5, 8])
def test_shards_of_every_integer_type_are_read_in_place(tmp_path, code):
    put_shard(tmp_path / "data" / "a", [[list(range(9))]], code)
    put_shard(tmp_path / "data" / "empty", [], code)
    data = prepare(tmp_path / "out", tmp_path / "data", model={"preset": "deepseek-llm-7b"})
    assert data.tokenizer is None
    assert not (tmp_path / "out").exists()
    batch = batches(data, tmp_path / "out", vocab=102_400).training(1, range(1))
    assert batch.targets.tolist() == [list(range(1, 9))]


def test_many_small_files_share_a_shard(tmp_path):
    for number, text in enumerate(MANY):
        put(tmp_path / "data" / f"{number:03}.py", text)
    data = prepare(tmp_path / "out", tmp_path / "data" / "*.py")
    assert len(data.sources[0].shards) == 1
    assert len(data.model_dump_json()) < 1000
    assert stored_tokens(data, tmp_path / "out") == byte_tokens(MANY)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize(("cores", "part_bytes"), [(1, 10**6), (5, 10**6), (5, 1)])
def test_tokens_do_not_depend_on_workers_or_cuts(tmp_path, monkeypatch, cores, part_bytes):
    monkeypatch.setattr(tokenise, "cores", lambda: cores)
    monkeypatch.setattr(parts, "PART_BYTES", part_bytes)
    for number in range(10):
        put(tmp_path / "data" / f"{number}.jsonl", json_lines(MANY[30 * number :][:30]))
    data = prepare(tmp_path / "out", tmp_path / "data", validation=[tmp_path / "data"])
    assert len(data.sources[0].shards) > 5
    assert stored_tokens(data, tmp_path / "out") == byte_tokens(MANY)
    assert data.validation[0].shards == data.sources[0].shards


@pytest.mark.usefixtures("small_shards")
def test_a_document_too_long_for_a_shard_goes_on_in_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 100)
    text = "".join(MANY)
    data = prepare(tmp_path / "out", put(tmp_path / "a.txt", text))
    assert len(data.sources[0].shards) == 2
    assert stored_tokens(data, tmp_path / "out") == byte_tokens([text])
    as_shards = prepare(
        tmp_path / "other", tmp_path / "out" / "tokens/*.bin", model=with_vocab(257)
    )
    assert as_shards.samples == data.samples


def test_memory_does_not_grow_with_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenise, "cores", lambda: 2)
    source = put(tmp_path / "a.txt.gz", gzip.compress(b"many words " * 5_000_000, 1))
    tracemalloc.start()
    try:
        data = prepare(tmp_path / "out", source)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert data.sources[0].tokens == 55_000_001
    assert peak < 25_000_000


KILLED_IN_THE_FOURTH_SHARD = """
import os, signal, sys
from outlast_corpus import encoding, parts
from tests.corpus.jobs import prepare
encoding.CHUNK_CHARACTERS, parts.SHARD_TOKENS = 500, 2000
index_bytes, calls = parts.index_bytes, iter(range(3, -1, -1))
def die(*arguments):
    return index_bytes(*arguments) if next(calls) else os.kill(os.getpid(), signal.SIGKILL)
parts.index_bytes = die
prepare(*sys.argv[1:])
"""


@pytest.mark.usefixtures("small_shards")
def test_tokenising_goes_on_after_a_kill(tmp_path, pytestconfig):
    source, output = put(tmp_path / "a.jsonl", json_lines(MANY)), tmp_path / "out"
    command = [sys.executable, "-c", KILLED_IN_THE_FOURTH_SHARD, output, source]
    assert subprocess.run(command, cwd=pytestconfig.rootpath).returncode == -signal.SIGKILL
    finished = {path: path.stat().st_ino for path in output.glob("tokens/*.idx")}
    assert len(finished) == 3
    data = prepare(output, source)
    assert stored_tokens(data, output) == byte_tokens(MANY)
    assert finished == {path: path.stat().st_ino for path in finished}
    assert prepare(output, source) == data


def test_shards_of_other_text_or_damaged_ones_are_not_reused(tmp_path):
    source, output = put(tmp_path / "a.txt", "the first text"), tmp_path / "out"
    prepare(output, source)
    next(output.glob("tokens/*.bin")).write_bytes(b"")
    assert stored_tokens(prepare(output, source), output) == byte_tokens(["the first text"])
    os.utime(put(source, "the other text"), (1, 1))
    assert stored_tokens(prepare(output, source), output) == byte_tokens(["the other text"])


def test_an_interrupt_stops_the_readers_and_leaves_no_half_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenise, "_REPORT_SECONDS", 0.001)
    monkeypatch.setattr(parts, "chunks", lambda _: iter(lambda: [encoding.Piece("a", 1, 1)], None))

    def interrupt(message):
        if re.search(r"read, [1-9]", message):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare_data(spec(tmp_path / "out", put(tmp_path / "a.txt", "endless")), interrupt)
    assert os.listdir(tmp_path / "out" / "tokens") == []


def test_real_text(tmp_path, shared):
    folder = shared / "data" / "pretrain"
    data = prepare(tmp_path, folder / "valid", validation=[folder / "train"], length=512)
    packed = b"".join(path.read_bytes() for path in sorted(folder.glob("valid/*")))
    lines = gzip.decompress(packed).splitlines()
    expected = byte_tokens(json.loads(line)["text"] for line in lines)
    assert stored_tokens(data, tmp_path) == expected
    assert data.samples == (len(expected) - 1) // 512
    assert batches(data, tmp_path, held_out=64).validation(range(64)).tokens.shape == (64, 512)


def test_s3_gives_the_batches_of_a_local_folder(tmp_path, s3, monkeypatch):
    content, index = megatron_files([[byte_tokens([text])] for text in DOCUMENTS], 4)
    given = {"text/a.jsonl.gz": gzip.compress(json_lines(MANY)), "s.bin": content, "s.idx": index}
    results = []
    for root in str(tmp_path), s3:
        for name, body in given.items():
            storage.write(f"{root}/{name}", body)
        model = {"preset": "tiny", "tokenizer": "bytes"}
        sources = {"uri": f"{root}/text", "weight": 1}, {"uri": f"{root}/s", "weight": 1}
        data = prepare(f"{root}/out", *sources, model=model, length=32, maskBetweenDocuments=True)
        reader = batches(data, f"{root}/out", size=20)
        results.append([array.tolist() for array in vars(reader.training(2, range(20))).values()])
    assert results[0] == results[1]
    assert storage.names(f"{s3}/out/tokenizer") == ["tokenizer.json", "tokenizer_config.json"]

    check_unchanged(data, f"{s3}/out")
    storage.write(f"{s3}/s.bin", bytes(len(content)))
    with pytest.raises(InputError, match=f"{s3}/s.bin has changed"):
        check_unchanged(data, f"{s3}/out")
    monkeypatch.setattr(stream, "RECHECK_SECONDS", 0)
    with pytest.raises(InputError, match=f"{s3}/s.bin has changed"):
        reader.training(3, range(2))


def test_a_wrong_bucket_or_key_is_the_users_mistake(tmp_path, s3, monkeypatch):
    for uri in f"{s3}-absent/data", f"{s3}/data", f"{s3}-absent/*.txt":
        with pytest.raises(InputError, match=r"sources\[0\].uri: .*(does not exist|matches no)"):
            prepare(tmp_path, uri)
    storage.locate(s3)[0].clear_instance_cache()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(InputError, match=r"sources\[0\].uri: no access to"):
        prepare(tmp_path, f"{s3}/data")
    storage.locate(s3)[0].clear_instance_cache()


BIN, IDX = megatron_files([[[1, 2, 3]], [[4, 5, 6, 7, 8, 9]]])


def shard(content=BIN, index=IDX):
    return {"d/a.bin": content, "d/a.idx": index}


def edited(at, value):
    return shard(index=IDX[:at] + bytes([value]) + IDX[at + 1 :])


BAD_SOURCES = {
    "missing": ({}, "d does not exist"),
    "only clutter": ({"d/README.md": "about", "d/.hidden.txt": "x"}, "d holds no data files"),
    "empty": ({"d/a.txt": "", "d/b.jsonl": '\n{"text": ""}'}, "d is empty"),
    "unknown kind": ({"d/a.txt": "x", "d/b.csv": "x"}, r"b\.csv is not named as text"),
    "name not UTF-8": ({"d/caf\udce9.txt": "x"}, "is not UTF-8; rename it"),
    "wrong field": ({"d/a.jsonl": json_lines(["x"], "body")}, "line 1: no field 'text'"),
    "text and shards": ({**shard(), "d/a.txt": "x"}, "both token shards .* and text"),
    "packed shard": ({"d/a.bin.gz": "x"}, "unpack it"),
    "no idx": ({"d/a.bin": BIN}, r"a\.idx does not exist"),
    "no bin": ({"d/a.idx": IDX}, r"a\.bin does not exist"),
    "cut bin": (shard(content=BIN[:-2]), "has 16 bytes, and its .idx describes 18"),
    "cut idx": (shard(index=IDX[:-8]), "has 74 bytes, and its header says 82"),
    "empty idx": (shard(index=b""), "MMIDIDX header"),
    "other idx": (edited(0, 0), "MMIDIDX header"),
    "version": (edited(9, 2), "its version is 2"),
    "floats": (edited(17, 7), "type code 7"),
    "huge count": (edited(25, 255), "its header says"),
    "lengths": (edited(34, 2), "offsets do not follow"),
    "documents": (edited(66, 9), "documents are not in order"),
    "large id": (shard(*megatron_files([[[1] * 20 + [384]]])), "token 20 has the id 384, .* 384"),
    "negative id": (shard(*megatron_files([[[1, -1]]], 4)), "token 1 has the id -1"),
    "short shard": (shard(*megatron_files([[[1] * 8]])), "has 8 tokens, and one sample needs 9"),
}


@pytest.mark.parametrize("kind", BAD_SOURCES)
def test_a_bad_source_is_refused_before_anything_is_written(tmp_path, kind):
    contents, message = BAD_SOURCES[kind]
    for name, content in contents.items():
        put(tmp_path / name, content)
    good, model = (
        put(tmp_path / "good.txt", "enough text"),
        {"preset": "tiny", "tokenizer": "bytes"},
    )
    with pytest.raises(InputError, match=rf"^spec\.data\.sources\[1\]\.uri: .*{message}"):
        prepare(tmp_path / "out", good, tmp_path / "d", model=model)
    assert not (tmp_path / "out").exists()


def test_other_bad_sources(tmp_path):
    good, short = put(tmp_path / "good.txt", "8 bytes."), put(tmp_path / "short.txt", "7 bytes")
    for uri, message in [
        (short, "has 8 tokens, and one sample needs 9"),
        (tmp_path / "*.jsonl", "matches no data files"),
        ("nosuch://bucket/a", "Protocol not known"),
    ]:
        with pytest.raises(InputError, match=rf"^spec\.data\.validation\[0\]\.uri: .*{message}"):
            prepare(tmp_path / "out", good, validation=[uri])


def test_past_the_scan_limit_a_shard_is_still_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(user_shards, "SCAN_BYTES", 0)
    prefix = put_shard(tmp_path / "a", [[[1] * 99_999 + [100]]])
    with pytest.raises(InputError, match="token 99,999 has the id 100"):
        prepare(tmp_path / "out", prefix, model=with_vocab(100))
