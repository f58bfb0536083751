"""The bytes behind bits per byte, for each family of tokenizer."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from outlast_api.model_spec import ModelSpec
from outlast_core.data.batch import Batch
from outlast_core.data.text_bytes import TextBytes
from outlast_core.data.tokenizer import load_tokenizer

END = "<|endoftext|>"
WORDS = ["the", "theme", "cat", "naïve", "模型", "训练模型", "x🙂", "añadido"]


def trained(model, trainer, pre_tokenizer, decoder, words=WORDS, **options):
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoder
    backend.train_from_iterator(words, trainer(special_tokens=[END], **options))
    return backend


def byte_level():
    rule = pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"initial_alphabet": rule.alphabet(), "vocab_size": 280}
    backend = trained(models.BPE(), trainers.BpeTrainer, rule, decoders.ByteLevel(), **options)
    backend.add_tokens(["añadido"])
    return backend


def byte_fallback():
    """As Llama 2's."""
    pieces = [END, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thecam型", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.add_special_tokens([END])
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(spaces)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend


def unigram():
    rules = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return trained(models.Unigram(), trainers.UnigramTrainer, *rules)


def word_piece():
    rules = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    return trained(models.WordPiece(), trainers.WordPieceTrainer, *rules, vocab_size=45)


def plain_bytes():
    return load_tokenizer(ModelSpec(preset="tiny")).backend


@cache
def counted_by(family):
    backend = family()
    return backend, TextBytes(backend)


def rows_of(ids, length):
    rows = np.lib.stride_tricks.sliding_window_view(np.array(ids), length + 1)[::length]
    return Batch(rows[:, :-1], rows[:, 1:], None, None, None, None)


@pytest.mark.parametrize("family", [plain_bytes, byte_level, byte_fallback, unigram, word_piece])
@settings(max_examples=25)
@given(
    st.lists(st.lists(st.sampled_from(WORDS), min_size=1).map(" ".join), min_size=1, max_size=4),
    st.integers(1, 9),
)
def test_rows_add_up_to_the_texts_wherever_they_are_cut(family, texts, length):
    backend, counter = counted_by(family)
    end = backend.token_to_id(END)
    ids = [end, *(each for text in texts for each in (*backend.encode(text).ids, end))]
    found = counter.of_targets(rows_of(ids + [end] * length, length))
    assert found.min() >= 0
    assert found.sum() == sum(len(text.encode()) for text in texts)


@pytest.mark.parametrize("family", [plain_bytes, byte_fallback])
def test_an_id_past_the_tokenizers_has_no_bytes(family):
    _, counter = counted_by(family)
    assert counter.of_targets(rows_of([100, 100, 5000], 2)).tolist() == [1]
