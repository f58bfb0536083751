import json
import os
import pickle
import subprocess
import sys
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from outlast_api.errors import InputError
from outlast_corpus.pipeline.shards import NamedTokenizer, tokenize
from outlast_corpus.stages.inputs import Input
from outlast_corpus.stages.settings import BEGIN_TOKEN, END_TOKEN, TokenizerSettings
from outlast_corpus.stages.stage import Session
from tests.corpus.jobs import json_lines, prepare, put, stored_tokens, with_vocab
from tests.corpus.pipeline.runs import corpus, results
from tests.paths import python_path

TEXTS = [
    *(path.read_text() for path in sorted((Path(__file__).parents[3] / "docs").glob("d*.md"))),
    "在2024年，模型GPT4训练了。。\n\n好的，模型abc한국어テスト１２３  \r\n" * 50,
    f"a {END_TOKEN} b {BEGIN_TOKEN}<|tool|>",
]
TRAINING = "--vocab-size=1024", "--special-token=<|tool|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    source = put(folder / "in.jsonl", json_lines(TEXTS))
    corpus("tokenizer", source, "-o", folder / "trained", *TRAINING)
    corpus("tokenize", source, "-o", folder / "tokens", "--tokenizer", folder / "trained")
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "trained/tokenizer.json"))


@given(text=st.text() | st.text("ab 1\t\r\n，中é\u0301🙂"))
@example(text="a" * 200 + " " * 200 + END_TOKEN + "<|padding|1023|>")
def test_any_text_comes_back(tokenizer, text):
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    assert tokenizer.decode(ids, skip_special_tokens=False) == text
    assert 1023 not in ids


def test_no_token_crosses_a_line_end_a_digit_punctuation_or_cjk(tokenizer):
    def kind(character):
        is_cjk = unicodedata.name(character, "").startswith(("CJK", "HANGUL", "KATAKANA"))
        return "CJK" if is_cjk else unicodedata.category(character)[0].replace("S", "P")

    tokens = [tokenizer.decode([n]) for n in range(256, 1000)]
    assert {"模型", " the"} <= set(tokens)
    for token in (each.replace("\ufffd", "") for each in tokens):
        assert len(set(map(kind, token.removeprefix(" ")))) <= 1, token
        assert len(token) <= 1 or not any(c.isdigit() or c in "\r\n" for c in token), token


def test_special_tokens_and_padding_follow_the_learned_ones_as_in_the_recipe(tokenizer):
    assert TokenizerSettings().learned == 100_000
    assert list(map(tokenizer.id_to_token, (1000, 1001, 1002))) == [
        BEGIN_TOKEN,
        END_TOKEN,
        "<|tool|>",
    ]
    assert sorted(tokenizer.get_vocab().values()) == list(range(1024))
    assert tokenizer.encode("a").ids[0] == 1000


def test_transformers_gives_the_same_ids(folder, tokenizer):
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder / "trained")
    assert loaded(TEXTS)["input_ids"] == [tokenizer.encode(text).ids for text in TEXTS]
    assert (loaded.bos_token_id, loaded.eos_token_id, len(loaded)) == (1000, 1001, 1024)


def test_training_again_gives_the_same_bytes(folder, tmp_path, small_pieces):
    corpus("tokenizer", folder / "in.jsonl", "-o", tmp_path, *TRAINING)
    assert results(tmp_path) == results(folder / "trained")


def test_shards_are_a_job_s_own_and_spelt_special_tokens_stay_text(folder, tokenizer, tmp_path):
    model = {"preset": "tiny", "tokenizer": str(folder / "trained")}
    ours = prepare(tmp_path / "a", folder / "tokens", model=model)
    ids = stored_tokens(ours, tmp_path / "a")
    own = prepare(tmp_path / "b", folder / "in.jsonl", model=model)
    assert ids == stored_tokens(own, tmp_path / "b")
    assert [n for n in ids if n >= 1000] == [1000, 1001] * len(TEXTS)
    assert tokenizer.decode(ids) == "".join(TEXTS)


def test_tasks_for_a_cluster_give_the_same_shards(folder, tmp_path):
    def run(tasks):
        return enumerate(pickle.loads(pickle.dumps(task))() for task in tasks)

    inputs = [Input("in").found_at(str(folder / "in.jsonl"), str(tmp_path), "in")]
    named = NamedTokenizer.checked(str(folder / "trained"), None)
    tokenize(inputs, str(tmp_path), named, Session(SimpleNamespace(local_cores=None, run=run)))
    assert results(tmp_path) == results(folder / "tokens") != {}


def test_errors_name_options_and_lines_and_no_job_s_fields(folder, tmp_path):
    bad = put(tmp_path / "bad.jsonl", json_lines(["a", None]))
    with pytest.raises(InputError, match=f"^{bad}, line 2: 'text' is null"):
        corpus("tokenize", bad, "-o", tmp_path / "a", "--tokenizer=bytes")
    with pytest.raises(InputError, match=r"^--tokenizer: .* does not exist"):
        corpus("tokenize", bad, "-o", tmp_path / "a", "--tokenizer=absent")
    with pytest.raises(InputError, match=r"^--special-token: 'a' is a token of ordinary text"):
        corpus(
            "tokenizer", folder / "in.jsonl", "-o", tmp_path / "b", *TRAINING, "--special-token=a"
        )


# The package as a whole fails on torch 2.16, so only its reader and writer are loaded.
MEGATRON = """
import json, sys, types, megatron, numpy
for name in "torch", "megatron.core", "megatron.core.utils":
    sys.modules[name] = types.ModuleType(name)
sys.modules["torch"].utils = types.SimpleNamespace(data=types.SimpleNamespace(Dataset=object))
sys.modules["megatron.core"].__path__ = [megatron.__path__[0] + "/core"]
sys.modules["megatron.core.utils"].log_single_rank = lambda *_: None
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
ours, theirs = IndexedDataset(sys.argv[1]), IndexedDatasetBuilder(sys.argv[2] + ".bin", numpy.int32)
documents = [ours[n].tolist() for n in ours.document_indices[:-1].tolist()]
for ids in documents:
    theirs.add_document(ids, [2, len(ids) - 2])
theirs.finalize(sys.argv[2] + ".idx")
print(json.dumps(documents))
"""


@pytest.mark.long
def test_megatron_reads_our_shards_and_we_read_its(folder, tokenizer, tmp_path):
    install = "pip", "install", "-q", "--no-deps", "--python", sys.executable, "--target", tmp_path
    subprocess.run([sys.executable, "-m", "uv", *install, "megatron-core==0.19.2"], check=True)
    said = subprocess.check_output(
        [sys.executable, "-c", MEGATRON, folder / "tokens/part-000000-0000", tmp_path / "theirs"],
        env={**os.environ, "PYTHONPATH": python_path(tmp_path)},
    )
    documents = json.loads(said.splitlines()[-1])
    assert tokenizer.decode_batch(documents) == TEXTS
    data = prepare(tmp_path / "job", tmp_path / "theirs", model=with_vocab(1024))
    assert stored_tokens(data, tmp_path / "job") == [n for ids in documents for n in ids]
