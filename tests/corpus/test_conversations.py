"""Preparing conversations and pairs, and reading them back."""

import gzip
import json
import os
import tracemalloc
from collections import Counter

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from outlast_api.errors import InputError
from outlast_api.model_spec import ModelSpec
from outlast_core import storage
from outlast_core.data.changes import check_unchanged
from outlast_core.data.chat import stored as stored_module
from outlast_core.data.chat.encoder import open_chat
from outlast_core.data.chat.examples import read_entries
from outlast_core.data.chat.layouts import conversation_of
from outlast_core.data.mirror import Mirror
from outlast_core.data.tokenizer import load_tokenizer
from outlast_core.weights.pinning import pin_weights
from outlast_corpus import conversations, parts, tokenise
from outlast_corpus.job_tokenizer import Inherited, job_tokenizer
from outlast_corpus.prepare import prepare_data
from tests.corpus import jobs
from tests.corpus.chats import (
    CHATML,
    lines,
    prepare,
    reply,
    samples_of,
    spec,
    stored,
    tokenizer_folder,
    user,
)
from tests.corpus.jobs import END, put

RECORDS = [{"prompt": f"Q{n}", "completion": "a" * (n % 7 + 1)} for n in range(60)]
PAIRS = [{"prompt": f"Q{n}", "chosen": "a" * (n % 7 + 1), "rejected": "no"} for n in range(60)]
CHAT = [user("one  two\n    three 你好"), reply("four"), user("five"), reply("six")]


def in_bytes(prompt, answer):
    asked, answered = f"User: {prompt}\n\nAssistant:".encode(), f" {answer}".encode()
    return [*asked, *answered, END], [False] * len(asked) + [True] * (len(answered) + 1)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(conversations, "CHUNK_RECORDS", 5)
    monkeypatch.setattr(parts, "SHARD_TOKENS", 400)
    monkeypatch.setattr(stored_module, "_BLOCK_SAMPLES", 4)


@pytest.fixture(scope="module")
def smol():
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("cores", [1, 3])
def test_pairs_come_back_whole_from_any_shard(tmp_path, monkeypatch, cores):
    monkeypatch.setattr(tokenise, "cores", lambda: cores)
    before = psutil.Process().children()
    data = prepare(tmp_path / "out", put(tmp_path / "a.jsonl", lines(PAIRS)), objective="dpo")
    assert psutil.Process().children() == before
    assert (data.samples, len(data.sources[0].shards)) == (60, 6)
    expected = [[in_bytes(p["prompt"], p[side]) for side in ("chosen", "rejected")] for p in PAIRS]
    assert stored(data, tmp_path / "out") == expected
    lengths = samples_of(data, tmp_path / "out").training.lengths([(0, n) for n in range(60)])
    assert lengths.tolist() == [len(chosen[0]) + len(rejected[0]) for chosen, rejected in expected]


@pytest.mark.usefixtures("small_shards")
def test_preparing_goes_on_after_an_interruption_with_its_counts(tmp_path, monkeypatch):
    records = [{**r, "completion": ""} if n % 9 == 0 else r for n, r in enumerate(RECORDS)]
    source, output = put(tmp_path / "a.jsonl", lines(records)), tmp_path / "out"
    index_bytes, left = parts.index_bytes, iter([1, 0])
    with monkeypatch.context() as patch:
        patch.setattr(parts, "index_bytes", lambda *given: 1 / next(left) and index_bytes(*given))
        with pytest.raises(ZeroDivisionError):
            prepare(output, source)
    (finished,) = output.glob("tokens/*.idx")
    inode = finished.stat().st_ino
    data = prepare(output, source)
    assert finished.stat().st_ino == inode
    assert data.dropped == {"emptyReply": 7}
    assert stored(data, output) == [[in_bytes(*r.values())] for r in records if r["completion"]]
    assert prepare(output, source, length=22).cut


def test_an_epoch_sees_each_sample_once_and_weights_set_the_shares(tmp_path):
    files = put(tmp_path / "a.jsonl", lines(RECORDS)), put(tmp_path / "b.json", lines(RECORDS[:12]))
    data = prepare(tmp_path / "out", *files, validation=files[1:])
    samples = samples_of(data, tmp_path / "out", size=8, held_out=5)
    epochs = [[i for n in range(9) for i in samples.training_ids(at + n)] for at in (1, 10)]
    everything = [(0, n) for n in range(60)] + [(1, n) for n in range(12)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == everything
    assert everything != epochs[0] != epochs[1]
    halves = samples_of(data, tmp_path / "out", size=4)
    assert halves.training_ids(4) + halves.training_ids(3) == epochs[0][12:16] + epochs[0][8:12]
    other_seed = samples_of(data, tmp_path / "out", seed=1, size=8, held_out=5)
    assert other_seed.training_ids(1) != samples.training_ids(1)
    assert other_seed.validation_ids() == samples.validation_ids()
    assert len(set(samples.validation_ids())) == 5

    weighted = prepare(
        tmp_path / "out", {"uri": files[0], "weight": 1}, {"uri": files[1], "weight": 3}
    )
    samples = samples_of(weighted, tmp_path / "out", size=16)
    assert Counter(source for source, _ in samples.training_ids(10**9)) == {0: 4, 1: 12}
    assert samples.validation_ids() == []


def test_drops_and_cuts_are_counted_and_nothing_left_is_an_error(tmp_path):
    extra = [{"prompt": "Q" * 99, "completion": "A"}] * 2 + [
        {"prompt": "Q", "completion": "A" * 99}
    ]
    source, said = put(tmp_path / "a.jsonl", lines(RECORDS + extra)), []
    data = prepare(tmp_path / "out", source, length=50, progress=said.append)
    assert (data.samples, data.dropped, data.cut) == (61, {"promptTooLong": 2}, {"replyCut": 1})
    assert any("2 dropped as promptTooLong" in s and s.endswith("a.jsonl, line 61") for s in said)
    with pytest.raises(InputError, match=r"sources\[0\].uri: .*nothing to train on: 63 dropped as"):
        prepare(tmp_path / "other", source, length=8)


WORKED = {"problem": "Q", "Passage": "P", "solution": "So A", "answer": "A"}


@pytest.mark.parametrize(
    ("records", "names"),
    [
        ([WORKED], "'Passage', 'answer'"),
        ([WORKED, {**WORKED, "solution": ""}], "'Passage', 'answer' (in 1 of them)"),
        ([{"messages": [user("Q"), reply("A")], "answer": "B"}], "'answer'"),
        ([{"instruction": "Q", "input": "", "output": "A", "prompt": "### Q"}], "'prompt'"),
        ([{"question": "Q", "system": "S", "answer": "A"}], ""),
    ],
)
def test_fields_that_are_not_read_are_named(tmp_path, records, names):
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for source in tmp_path / "a.parquet", put(tmp_path / "a.jsonl", lines(records)):
        said = []
        conversations.list_conversations(spec(tmp_path / "out", source), said.append)
        assert "".join(said).partition("these fields are not read: ")[2] == names


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.txt", "text", "is not named as JSON"),
        ("b.bin", "", "token shards"),
        ("b.csv", "prompt,completion\nQ,A,B", "line 2: it has 3 cells"),
    ],
)
def test_a_wrong_file_in_a_folder_is_named(tmp_path, name, content, message):
    put(tmp_path / "data" / "a.jsonl", lines(RECORDS))
    put(tmp_path / "data" / name, content)
    with pytest.raises(InputError, match=rf"^spec.data.sources\[0\].uri: .*{message}"):
        prepare(tmp_path / "out", tmp_path / "data")
    assert not [path for path in tmp_path.glob("out/**/*") if path.is_file()]


def test_changes_and_misuse_are_noticed(tmp_path):
    source, output = put(tmp_path / "a.jsonl", lines(RECORDS)), tmp_path / "out"
    data = prepare(output, source)
    check_unchanged(data, str(output))
    with pytest.raises(InputError, match="outside the model's vocabulary"):
        jobs.prepare(tmp_path / "other", output / "tokens/*.bin", model=jobs.with_vocab(257))
    put(source, lines(RECORDS[1:]))
    with pytest.raises(InputError, match=r"a\.jsonl has changed"):
        check_unchanged(data, str(output))
    with pytest.raises(InputError, match="is empty"):
        prepare(output, put(source, "[]"))


@pytest.mark.usefixtures("small_shards")
def test_samples_are_read_from_s3_and_from_a_mirror(s3):
    storage.write(f"{s3}/data/a.jsonl.gz", gzip.compress(lines(RECORDS).encode()))
    data = prepare(f"{s3}/out", f"{s3}/data")
    expected = [[in_bytes(*record.values())] for record in RECORDS]
    assert stored(data, f"{s3}/out") == expected
    mirror = Mirror(data, f"{s3}/out")
    mirror.copying.join()
    storage.remove(f"{s3}/out")
    assert stored(mirror.data, f"{s3}/out") == expected
    mirror.remove()


def test_memory_does_not_grow_with_an_array(tmp_path):
    record = json.dumps({"prompt": "Q", "completion": "A", "notes": "x" * 10_000})
    source = put(
        tmp_path / "a.json.gz", gzip.compress(f"[{','.join([record] * 5000)}]".encode(), 1)
    )
    tracemalloc.start()
    try:
        data = prepare(tmp_path / "out", source)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert data.samples == 5000
    assert peak < 20_000_000


def test_the_template_is_the_specs_else_the_models_and_is_handed_on(tmp_path):
    folder = tokenizer_folder(tmp_path / "model", CHATML)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=320, eos_token_id=[5, 6])
    LlamaForCausalLM(config).save_pretrained(folder)
    origin, source = pin_weights(folder), put(tmp_path / "a.jsonl", lines([{"messages": CHAT}]))
    for name, given in ("own", None), ("given", "{{ bos_token }}" + CHATML):
        output, model = tmp_path / name, {"weights": folder, "chatTemplate": given}
        data = prepare_data(spec(output, source, model=model), lambda _: None, origin)
        saved = AutoTokenizer.from_pretrained(output / "tokenizer")
        assert saved.chat_template == (given or CHATML)
        (((tokens, _),),) = stored(data, output)
        assert tokens == saved.apply_chat_template(CHAT, return_dict=False)[:-1]
        assert tokens.count(saved.bos_token_id) == bool(given)
        end, eos = saved.convert_tokens_to_ids(["<|end|>", "</s>"])
        assert data.tokenizer.stop_ids == [end, 5, 6, eos]

    text = put(tmp_path / "a.txt", "one two " * 9)
    data = prepare_data(
        jobs.spec(tmp_path / "more", text, model={"weights": folder}), print, origin
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "more" / "tokenizer").chat_template == CHATML
    assert data.tokenizer.stop_ids == [5, 6, eos]
    os.remove(f"{folder}/tokenizer.json")
    with pytest.raises(InputError, match=r"spec.model.tokenizer: .* has no tokenizer.json"):
        prepare_data(spec(tmp_path / "none", source, model={"weights": folder}), print, origin)


def test_a_named_tokenizer_keeps_the_weights_stop_tokens(tmp_path):
    folder = tokenizer_folder(tmp_path)
    model = ModelSpec(preset="tiny", tokenizer=folder)
    end = load_tokenizer(model).backend.token_to_id("<|end|>")
    assert job_tokenizer(model, Inherited("weights", folder, (5, end))).stop_ids == (end,)


@pytest.mark.parametrize("adds", [True, False])
def test_add_bos_token_yields_to_tokenizer_json_as_in_transformers(tmp_path, adds):
    folder = tokenizer_folder(tmp_path, add_bos_token=not adds)
    if not adds:
        rules = json.loads((tmp_path / "tokenizer.json").read_bytes())
        put(tmp_path / "tokenizer.json", json.dumps(rules | {"post_processor": None}))
    begin_ids = load_tokenizer(ModelSpec(preset="tiny", tokenizer=folder)).begin_ids
    assert begin_ids == AutoTokenizer.from_pretrained(folder)("").input_ids
    assert len(begin_ids) == adds


def test_smollm2_gives_the_tokens_of_transformers(smol, shared):
    # AutoTokenizer would replace the rules in tokenizer.json with those of GPT-2.
    reference = PreTrainedTokenizerFast.from_pretrained(smol)
    with open_chat(smol) as encoder:
        for name in "oasst_zh.messages.jsonl", "asqa_en.messages.jsonl":
            path = shared / "data" / "sft" / name
            chats = [json.loads(line)["messages"] for line in path.read_bytes().splitlines()[:60]]
            with path.open("rb") as file:
                entries = list(read_entries(name, file, conversation_of))[:60]
            for messages, result in zip(chats, encoder.encode(entries, 10**5), strict=True):
                (found,) = result.sample
                expected = reference.apply_chat_template(messages, return_dict=False)
                assert found.tokens.tolist() == expected[:-1]
                answers = "".join(m["content"] + "<|im_end|>" for m in messages[1::2])
                assert reference.decode(found.tokens[found.is_target]) == answers


RECORD_COUNTS = {"sft": 10_135 + 689, "preference": 3_636 + 200}


@pytest.mark.long
@pytest.mark.parametrize("folder", RECORD_COUNTS)
def test_every_shared_file_prepares_and_converted_copies_agree(tmp_path, shared, smol, folder):
    paths = sorted((shared / "data" / folder).iterdir())
    objective = "sft" if folder == "sft" else "dpo"
    data = prepare(tmp_path, *paths, objective=objective, model={"tokenizer": smol}, length=2**15)
    assert (data.samples, data.dropped, data.cut) == (RECORD_COUNTS[folder], {}, {})
    copy, original = (stored(data, tmp_path, n) for n, p in enumerate(paths) if "oasst" in p.name)
    assert len(copy) >= 200
    assert copy == original[: len(copy)]


@pytest.mark.parametrize("folder", RECORD_COUNTS)
def test_every_shared_file_is_read_and_converted_copies_agree(shared, tmp_path, folder):
    paths = sorted((shared / "data" / folder).iterdir())
    job = spec(tmp_path, *paths, objective="sft" if folder == "sft" else "dpo")
    found = {
        path.name: [
            json.loads(e.example)["conversations"] for e in conversations.entries_of(s, job)
        ]
        for path, s in zip(paths, conversations.list_conversations(job, print), strict=True)
    }
    assert sum(map(len, found.values())) == RECORD_COUNTS[folder]
    copy, original = (chats for name, chats in found.items() if "oasst" in name)
    assert copy == original[: len(copy)]
