import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

from outlast_api.errors import InputError
from outlast_api.model_spec import ModelSpec
from outlast_core.data.tokenizer import tokenizer_size
from outlast_corpus import encoding
from tests.corpus.jobs import (
    DOCUMENTS,
    END,
    json_lines,
    prepare,
    put,
    put_shard,
    stored_tokens,
    with_vocab,
)

BEGIN_TOKEN, END_TOKEN = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"


def trained(special=(BEGIN_TOKEN, END_TOKEN), template=f"{BEGIN_TOKEN} $A"):
    """Byte-level BPE that adds a start token, as DeepSeek's does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(DOCUMENTS, trainer)
    tokenizer.add_special_tokens(list(special))
    if template:
        ids = [(token, tokenizer.token_to_id(token)) for token in special]
        tokenizer.post_processor = TemplateProcessing(single=template, special_tokens=ids)
    return tokenizer


def prepared_with(folder, tokenizer, documents=DOCUMENTS, config=None, **model):
    put(folder / "t" / "tokenizer.json", tokenizer.to_str())
    if config:
        put(folder / "t" / "tokenizer_config.json", json.dumps(config))
    source = put(folder / "a.jsonl", json_lines(documents))
    model = {"tokenizer": str(folder / "t"), **(model if "shape" in model else tiny(**model))}
    return prepare(folder / "out", source, model=model)


def tiny(**model):
    return {"preset": "tiny", **model}


@pytest.mark.parametrize("template", [None, f"{BEGIN_TOKEN} $A", f"{BEGIN_TOKEN} $A {END_TOKEN}"])
def test_a_document_is_its_tokens_between_one_start_and_one_end(tmp_path, template):
    tokenizer = trained(template=template)
    begin, end = (tokenizer.token_to_id(token) for token in (BEGIN_TOKEN, END_TOKEN))
    expected = []
    for text in DOCUMENTS:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        expected += [begin, *ids, end] if template else [*ids, end]
    tokenizer.enable_padding(length=99)
    tokenizer.enable_truncation(4)
    tokenizer.model.dropout = 0.5
    data = prepared_with(tmp_path, tokenizer)
    assert stored_tokens(data, tmp_path / "out") == expected
    assert (data.tokenizer.begin_id, data.tokenizer.end_id) == (begin if template else None, end)


@pytest.mark.parametrize("is_special", [True, False])
def test_a_special_token_spelt_in_a_document_stays_text(tmp_path, is_special):
    tokenizer = trained(special=[BEGIN_TOKEN] + [END_TOKEN] * is_special)
    tokenizer.add_tokens([] if is_special else [END_TOKEN])
    text = f"a {END_TOKEN}{BEGIN_TOKEN} b"
    ids = stored_tokens(prepared_with(tmp_path, tokenizer, [text]), tmp_path / "out")[1:-1]
    assert max(ids) < tokenizer.get_vocab_size(with_added_tokens=False)
    assert tokenizer.decode(ids) == text


def test_a_special_token_that_is_also_a_unigram_piece_stays_text(tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -5.0) for letter in "</s>a")]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    tokenizer.add_tokens(["extra"])
    data = prepared_with(tmp_path, tokenizer, ["a</s>a?extra"])
    assert stored_tokens(data, tmp_path / "out") == [6, 2, 3, 4, 5, 6, 0, 7, 1]


def like_llama_2():
    """It puts a space before every text, and splits nothing before merging."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([text.replace("\n", " \n ") for text in DOCUMENTS], trainer)
    tokenizer.pre_tokenizer = None
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("make", [trained, like_llama_2])
def test_a_long_document_is_cut_without_changing_its_tokens(tmp_path, monkeypatch, make):
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 31)
    tokenizer, text = make(), "\n\n".join(DOCUMENTS * 20)
    data = prepared_with(tmp_path, tokenizer, [text])
    assert stored_tokens(data, tmp_path / "out")[:-1] == tokenizer.encode(text).ids


def test_a_long_document_with_no_place_to_cut_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", 3)
    tokenizer, text = trained(), "nds第二篇" * 30
    data = prepared_with(tmp_path, tokenizer, [text])
    assert tokenizer.decode(stored_tokens(data, tmp_path / "out")) == text


def test_ids_past_16_bits_are_kept_and_size_is_the_highest_id(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"</s>": 0, "a": 70_000}, unk_token="</s>"))
    data = prepared_with(tmp_path, tokenizer, ["a"] * 5)
    assert stored_tokens(data, tmp_path / "out") == [70_000, 0] * 5
    for uri in tmp_path / "t", tmp_path / "t" / "tokenizer.json":
        assert (
            tokenizer_size(ModelSpec(**tiny(tokenizer=str(uri)))) == data.tokenizer.size == 70_001
        )


@pytest.mark.parametrize("kind", ["bytes", "byte-level BPE"])
def test_auto_tokenizer_gives_the_ids_of_tokenizer_json(tmp_path, kind):
    from transformers import AutoTokenizer

    if kind == "bytes":
        data = prepare(tmp_path / "out", put(tmp_path / "a.txt", "enough text"))
        assert (data.tokenizer.size, data.tokenizer.end_id) == (257, END)
    else:
        config = {"tokenizer_class": "LlamaTokenizerFast", "eos_token": {"content": END_TOKEN}}
        data = prepared_with(tmp_path, trained(), config=config)
    folder = tmp_path / "out" / "tokenizer"
    put(folder / "config.json", '{"model_type": "llama"}')
    auto = AutoTokenizer.from_pretrained(folder)
    plain = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert (auto.bos_token_id, auto.eos_token_id) == (
        data.tokenizer.begin_id,
        data.tokenizer.end_id,
    )
    assert len(auto) == data.tokenizer.size
    for text in *DOCUMENTS[:3], "   runs   of spaces , n't  ", "".join(map(chr, range(2200))):
        ids = auto(text)["input_ids"]
        assert ids == plain.encode(text).ids
        assert ids == (list(text.encode()) if kind == "bytes" else trained().encode(text).ids)
        assert auto.decode(ids, skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("special", "config", "model", "expected"),
    [
        (["</s>", "<eos>", "<x>"], {"eos_token": "<eos>"}, {"endToken": "<x>"}, "<x>"),
        (["</s>", "<eos>"], {"eos_token": "<eos>"}, {}, "<eos>"),
        (["</s>", "<eos>"], {"eos_token": {"content": "</s>"}}, {}, "</s>"),
        (["<x>", "</s>"], {"eos_token": None}, {}, "</s>"),
    ],
)
def test_where_the_end_token_comes_from(tmp_path, special, config, model, expected):
    tokenizer = trained(special, template=None)
    data = prepared_with(tmp_path, tokenizer, config=config, **model)
    assert data.tokenizer.end_id == tokenizer.token_to_id(expected)


@pytest.mark.parametrize(
    ("special", "model", "message"),
    [
        (["</s>", "<eos>"], {}, "endToken: .* it has </s> and <eos>; set endToken"),
        (["<x>"], {}, "endToken: .* none of the usual names"),
        (["</s>"], {"endToken": "<x>"}, "endToken: the tokenizer has no token '<x>'"),
        (["</s>"], with_vocab(300), "shape.vocabSize: .* 300 is too small .* 331"),
    ],
)
def test_a_tokenizer_that_does_not_suit_is_refused(tmp_path, special, model, message):
    with pytest.raises(InputError, match=rf"^spec\.model\.{message}"):
        prepared_with(tmp_path, trained(special, template=None), **model)
    assert not (tmp_path / "out").exists()


def test_a_tokenizer_that_is_missing_or_broken_is_refused(tmp_path):
    text, shard = put(tmp_path / "a.txt", "enough text"), put_shard(tmp_path / "s", [[[1] * 9]])
    sentencepiece = put(tmp_path / "tokenizer.model", b"\n\x0e\xff")
    for sources, model, message in [
        ([text], tiny(tokenizer=str(tmp_path)), r"tokenizer\.json does not exist"),
        ([text], tiny(tokenizer=str(text)), "is not a tokenizer"),
        ([text], tiny(tokenizer=str(sentencepiece)), "is not a tokenizer"),
        ([text], tiny(tokenizer="nosuch://a"), "Protocol not known"),
        ([text, shard], tiny(), "both text and token shards"),
        ([text], {"preset": "deepseek-llm-7b"}, "needs a tokenizer for text"),
        ([shard], tiny(), "vocabSize"),
    ]:
        with pytest.raises(InputError, match=rf"^spec\.model\.tokenizer: .*{message}"):
            prepare(tmp_path / "out", *sources, model=model)
    assert not (tmp_path / "out").exists()
