"""A later job copies an earlier one's tokens, and gets what it would have made itself."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from outlast_api.jobfile import load_link
from outlast_core import storage
from outlast_core.data import files, listing
from outlast_core.data.changes import check_unchanged
from outlast_corpus import encoding, parts, token_cache, tokenise
from outlast_corpus.prepare import prepare_data
from outlast_runtime.preparation import prepare_output
from outlast_runtime.progress import Progress
from tests.chaos.s3_gates import scoped_to
from tests.chaos.s3_proxy import S3Proxy
from tests.cli.scripted_api import ScriptedApi, refusal
from tests.corpus import chats
from tests.corpus.jobs import byte_tokens, json_lines, prepare, put, spec, stored_tokens
from tests.jobs import small_job, write_job
from tests.runtime.local_run import outlast

TEXTS = [f"document {number} " * (1 + number % 7) for number in range(100)]
TOKENS = byte_tokens(TEXTS)
RECORDS = {
    "sft": [{"prompt": f"one {n}", "completion": "three " * n} for n in range(20)],
    "dpo": [{"prompt": f"one {n}", "chosen": "two " * n, "rejected": "four"} for n in range(20)],
}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(parts, "SHARD_TOKENS", 2000)


@pytest.fixture
def source(tmp_path):
    return put(tmp_path / "data" / "a.jsonl", json_lines(TEXTS))


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    """A folder with the text in data/."""
    root = str(tmp_path) if request.param == "local" else request.getfixturevalue("s3")
    storage.write(f"{root}/data/a.jsonl", json_lines(TEXTS))
    return root


def forbid_tokenising(monkeypatch):
    monkeypatch.setattr(tokenise, "tokenise_part", lambda *_: pytest.fail("tokenised again"))


def with_cache(job, cache, said=None):
    job = job.model_copy(update={"token_cache": str(cache)})
    return prepare_data(job, [].append if said is None else said.append)


def contents(data, output):
    shards = [shard for source in data.sources for shard in source.shards]
    return [storage.read(uri) for shard in shards for uri, _ in shard.files(str(output))]


def every_file(folder):
    store, path = storage.locate(str(folder))
    return [store.unstrip_protocol(name) for name in store.find(path)]


def test_a_later_job_copies_the_tokens_and_then_needs_nothing_else(root, monkeypatch):
    assert prepare(f"{root}/first", f"{root}/data").reused_tokens == 0
    forbid_tokenising(monkeypatch)
    for earlier, later in ("first", "second"), ("second", "third"):
        said, model = [], {"preset": "small", "tokenizer": "bytes"}
        job = spec(f"{root}/{later}", f"{root}/data", model=model, length=16)
        data = prepare_data(job, said.append)
        assert f"Reused {len(TOKENS):,} tokens that an earlier job made" in said
        storage.remove(f"{root}/{earlier}")
    storage.remove(f"{root}/.outlast-tokens")
    check_unchanged(data, f"{root}/third")
    assert len(data.sources[0].shards) > 1
    assert stored_tokens(data, f"{root}/third") == TOKENS


def test_another_mix_tokenises_only_its_new_source(tmp_path, source):
    prepare(tmp_path / "first", source)
    new = {"uri": put(tmp_path / "b.txt", "some other text"), "weight": 1}
    data = prepare(tmp_path / "second", new, {"uri": source, "weight": 3}, validation=[source])
    assert data.reused_tokens == len(TOKENS)
    assert stored_tokens(data, tmp_path / "second") == byte_tokens(["some other text"])
    assert stored_tokens(data, tmp_path / "second", source=1) == TOKENS


@pytest.mark.parametrize("objective", RECORDS)
def test_conversations_and_pairs_are_reused_with_their_counts(tmp_path, monkeypatch, objective):
    source = put(tmp_path / "a.jsonl", chats.lines(RECORDS[objective]))
    first = chats.prepare(tmp_path / "first", source, objective=objective, length=64)
    forbid_tokenising(monkeypatch)
    second = chats.prepare(tmp_path / "second", source, objective=objective, length=64)
    assert first.cut
    assert (second.cut, second.dropped, second.longest) == (first.cut, first.dropped, first.longest)
    assert chats.stored(second, tmp_path / "second") == chats.stored(first, tmp_path / "first")


@pytest.mark.parametrize("change", ["field", "tokenizer", "end token", "library", "revision"])
def test_text_is_tokenised_again_if_its_tokens_may_differ(tmp_path, monkeypatch, change):
    source = put(tmp_path / "a.jsonl", json.dumps({"text": "one " * 20, "body": "two " * 20}))
    model = {"preset": "tiny", "tokenizer": chats.tokenizer_folder(tmp_path / "tokenizer")}
    prepare(tmp_path / "first", source, model=model)
    assert prepare(tmp_path / "same", source, model=model).reused_tokens
    match change:
        case "field":
            source = {"uri": source, "textField": "body"}
        case "tokenizer":
            chats.tokenizer_folder(tmp_path / "tokenizer", kind="spaces")
        case "end token":
            model["endToken"] = "<|end|>"
        case "library":
            monkeypatch.setattr(token_cache, "version", lambda _: "99")
        case "revision":
            monkeypatch.setattr(parts, "_REVISION", 99)
    assert not prepare(tmp_path / "second", source, model=model).reused_tokens


@pytest.mark.parametrize("change", ["template", "length", "objective"])
def test_conversations_are_tokenised_again_if_their_tokens_may_differ(tmp_path, change):
    record = {"prompt": "one", "chosen": "two", "rejected": "four", "answer": "two"}
    source = put(tmp_path / "a.jsonl", chats.lines([record]))
    model = {"tokenizer": chats.tokenizer_folder(tmp_path / "tokenizer")}
    options = {"model": model, "objective": "dpo", "length": 64}
    chats.prepare(tmp_path / "first", source, **options)
    options |= {
        "template": {"model": model | {"chatTemplate": chats.CHATML}},
        "length": {"length": 63},
        "objective": {"objective": "sft"},
    }[change]
    assert not chats.prepare(tmp_path / "second", source, **options).reused_tokens


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(root):
    prepare(f"{root}/first", f"{root}/data")
    file, edited = f"{root}/data/a.jsonl", [text.upper() for text in TEXTS]
    before = storage.is_local(file) and os.stat(file)
    storage.write(file, json_lines(edited))
    if before:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    data = prepare(f"{root}/second", f"{root}/data")
    assert stored_tokens(data, f"{root}/second") == byte_tokens(edited)


def test_tokens_of_an_object_that_was_replaced_meanwhile_are_not_offered(s3):
    storage.write(f"{s3}/a.txt", b"the first text")

    def replace(message):
        if message.startswith("Tokenising"):
            storage.write(f"{s3}/a.txt", b"the other text")

    prepare_data(spec(f"{s3}/first", f"{s3}/a.txt"), replace)
    storage.write(f"{s3}/a.txt", b"the first text")
    data = prepare(f"{s3}/second", f"{s3}/a.txt")
    assert stored_tokens(data, f"{s3}/second") == byte_tokens(["the first text"])


def test_tokens_of_a_file_that_was_replaced_after_it_was_hashed_are_not_offered(
    tmp_path, monkeypatch
):
    source, aside = put(tmp_path / "a.txt", "the first text"), tmp_path / "aside"
    blocks = files.blocks

    def replace_afterwards(uri):
        yield from blocks(uri)
        source.rename(aside)
        put(source, "another, longer text")

    with monkeypatch.context() as large_files:
        large_files.setattr(files, "BLOCK_BYTES", 4)
        large_files.setattr(files, "blocks", replace_afterwards)
        prepare(tmp_path / "first", source)
    aside.replace(source)
    data = prepare(tmp_path / "second", source)
    assert stored_tokens(data, tmp_path / "second") == byte_tokens(["the first text"])


def test_an_etag_that_is_no_hash_proves_nothing(s3, monkeypatch):
    def with_a_fixed_etag(info, version_from_info=files.version_from_info):
        return version_from_info(info | {"ETag": "0" * 32 + "-1"})

    for module in files, listing:
        monkeypatch.setattr(module, "version_from_info", with_a_fixed_etag)
    for name, text, is_reused in ("a", "first", False), ("b", "other", False), ("c", "other", True):
        storage.write(f"{s3}/a.txt", f"the {text} text".encode())
        data = prepare(f"{s3}/{name}", f"{s3}/a.txt")
        assert stored_tokens(data, f"{s3}/{name}") == byte_tokens([f"the {text} text"])
        assert bool(data.reused_tokens) == is_reused


DAMAGE = {
    "flipped shard": ("first", "0001.bin", lambda old: b"\1\1" + old[2:]),
    "cut index": ("first", "0002.idx", lambda old: old[:-8]),
    "lost shard": ("first", "0001.bin", None),
    "edited record": (
        "first/tokens",
        ".json",
        lambda old: old.replace(b'"tokens":', b'"tokens":1'),
    ),
    "half a note": (".outlast-tokens", ".json", lambda old: old[:20]),
    "note of a store": (".outlast-tokens", ".json", lambda old: old.replace(b':"', b':"no://', 1)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_costs_only_time(root, kind):
    folder, ending, spoil = DAMAGE[kind]
    expected = contents(prepare(f"{root}/first", f"{root}/data"), f"{root}/first")
    (uri,) = (uri for uri in every_file(f"{root}/{folder}") if uri.endswith(ending))
    if spoil:
        storage.write(uri, spoil(storage.read(uri)))
    else:
        storage.remove(uri)
    for output, reused in (f"{root}/second", 0), (f"{root}/third", len(TOKENS)):
        data = prepare(output, f"{root}/data")
        assert (data.reused_tokens, contents(data, output)) == (reused, expected)


def test_later_damage_to_the_earlier_output_does_not_reach_the_copy(tmp_path, source):
    prepare(tmp_path / "first", source)
    data = prepare(tmp_path / "second", source)
    for shard in tmp_path.glob("first/tokens/*.bin"):
        shard.write_bytes(b"")
    assert stored_tokens(data, tmp_path / "second") == TOKENS


def test_jobs_that_race_all_get_the_same_tokens(root):
    outputs = [f"{root}/job-{number}" for number in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda output: prepare(output, f"{root}/data"), outputs))
    assert list(map(stored_tokens, results, outputs, strict=True)) == [TOKENS] * 6
    assert results[-1].reused_tokens


def test_the_cache_keeps_nothing_of_a_deleted_output(tmp_path, source):
    prepare(tmp_path / "first", source)
    (note,) = tmp_path.glob(".outlast-tokens/*/*")
    assert json.loads(note.read_text()).keys() == {"output", "checksum"}
    shutil.rmtree(tmp_path / "first")
    assert not prepare(tmp_path / "second", source).reused_tokens
    assert not note.exists()


def test_another_users_note_counts_only_in_a_named_cache(tmp_path, source, monkeypatch):
    prepare(tmp_path / "first", source)
    real = os.lstat

    def lstat(path, **options):
        found = real(path, **options)
        owner = found.st_uid + (".outlast-tokens" in str(path))
        return os.stat_result((*found[:4], owner, *found[5:]))

    monkeypatch.setattr(os, "lstat", lstat)
    assert not prepare(tmp_path / "second", source).reused_tokens
    assert with_cache(spec(tmp_path / "third", source), tmp_path / ".outlast-tokens").reused_tokens


def test_outputs_far_apart_meet_in_the_users_cache_or_a_named_one(tmp_path, source, monkeypatch):
    with_cache(spec(tmp_path / "a/out", source), tmp_path / "named")
    assert with_cache(spec(tmp_path / "b/out", source), tmp_path / "named").reused_tokens
    monkeypatch.setenv("OUTLAST_CACHE_HOME", str(tmp_path / "home"))
    assert not prepare(tmp_path / "c/out", source).reused_tokens
    assert prepare(tmp_path / "d/out", source).reused_tokens
    assert (tmp_path / "home/tokens").stat().st_mode & 0o077 == 0


def test_none_neither_reads_nor_writes_a_cache(tmp_path, source):
    with_cache(spec(tmp_path / "first", source), "none")
    assert sorted(os.listdir(tmp_path)) == ["data", "first"]
    prepare(tmp_path / "second", source)
    assert not with_cache(spec(tmp_path / "third", source), "none").reused_tokens


@pytest.mark.parametrize("cache", ["{source}/below-a-file", "http://{server}/notes"])
def test_a_named_cache_that_cannot_be_used_is_reported(tmp_path, source, cache):
    said = []
    with ScriptedApi(tmp_path) as server:
        server.answers = [refusal(404)]
        cache = cache.format(source=source, server=f"127.0.0.1:{server.server_port}")
        data = with_cache(spec(tmp_path / "out", source), cache, said)
    assert stored_tokens(data, tmp_path / "out") == TOKENS
    assert any(line.startswith("spec.tokenCache: going on without it") for line in said)


@pytest.mark.parametrize("allowed", [[], [".outlast-tokens"]])
def test_keys_for_one_output_do_without_the_rest(s3, s3_server, aws_settings, source, allowed):
    prepare(f"{s3}/first", source)
    with S3Proxy(s3_server, scoped_to(*(f"{s3}/{name}" for name in ["second", *allowed]))) as proxy:
        aws_settings(proxy.environment)
        data = prepare(f"{s3}/second", source)
        assert (data.reused_tokens, stored_tokens(data, f"{s3}/second")) == (0, TOKENS)
    assert proxy.refusals["AccessDenied"]


@pytest.mark.parametrize("copies", [True, False])
def test_s3_copies_shards_itself_if_it_can(s3, s3_server, aws_settings, source, copies):
    def gate(request):
        refuses = not copies and request.headers["x-amz-copy-source"]
        return (400, "InvalidRequest") if refuses else None

    prepare(f"{s3}/first", source)
    with S3Proxy(s3_server, gate) as proxy:
        aws_settings(proxy.environment)
        data = prepare(f"{s3}/second", source)
        read = [path for verb, path, _ in proxy.passed if verb == "GET" and path.endswith(".bin")]
        assert bool(read) != copies
        assert (data.reused_tokens, stored_tokens(data, f"{s3}/second")) == (len(TOKENS), TOKENS)


def test_the_command_and_the_head_say_that_tokens_were_reused(tmp_path):
    path = write_job(tmp_path, small_job("first", tokenCache="notes"))
    prepare_output(load_link(path, (), None).job.spec, print)
    changes = ["spec.output=second", "spec.training.seed=1"]
    done = outlast("prepare", path, *(f"--set={change}" for change in changes))
    assert "Reused" in done.stdout, done.stderr
    assert "Tokenising" not in done.stdout
    assert (tmp_path / "notes").is_dir()
    progress = Progress()
    progress.prepared(prepare_output(load_link(path, changes, None).job.spec, print).job)
    assert [notice.reason for notice in progress.notices] == ["TokensReused"]
