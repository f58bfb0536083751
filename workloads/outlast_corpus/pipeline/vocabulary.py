"""The recipe's byte-level BPE, as a standard tokenizer.json."""

import json
from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from outlast_api.errors import InputError
from outlast_core.data.prepared import TokenizerInfo
from outlast_core.data.tokenizer import JobTokenizer
from outlast_corpus.stages.settings import BEGIN_TOKEN, END_TOKEN, TokenizerSettings

_CJK = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}ー"
_SPACE = r"[^\S\r\n]"
# No token spans two matches. A run ends after 64 characters, as training on it is quadratic.
_RUNS = "|".join(
    [
        r"[\r\n]",
        rf" ?[\p{{L}}\p{{M}}&&[^{_CJK}]]{{1,64}}",
        r"\p{N}",
        r" ?[\p{P}\p{S}]{1,64}",
        rf"[{_CJK}&&\p{{L}}]{{1,64}}",
        rf"{_SPACE}{{1,64}}(?!\S)",
        _SPACE,
    ]
)


def train(batches: Iterable[list[str]], settings: TokenizerSettings) -> tuple[JobTokenizer, int]:
    """With the number of tokens that it has learned. The special ones follow, then padding."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_RUNS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.learned,
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(batches, trainer)
    rules = json.loads(tokenizer.to_str())
    vocab: dict[str, int] = rules["model"]["vocab"]
    learned = len(vocab)
    for token in settings.specials:
        if token in vocab:
            raise InputError(f"specialTokens: {token!r} is a token of ordinary text; try <{token}>")
        vocab[token] = len(vocab)
    # No merge makes these, so no text is ever encoded as one.
    vocab |= {f"<|padding|{n}|>": n for n in range(len(vocab), settings.vocab_size)}
    tokenizer = Tokenizer.from_str(json.dumps(rules))
    tokenizer.add_special_tokens(settings.specials)
    begin = vocab[BEGIN_TOKEN]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{BEGIN_TOKEN} $A", f"{BEGIN_TOKEN} $A {BEGIN_TOKEN}:1 $B:1", [(BEGIN_TOKEN, begin)]
    )
    info = TokenizerInfo(size=len(vocab), begin_id=begin, end_id=vocab[END_TOKEN])
    return JobTokenizer(tokenizer, tokenizer, False, [begin], info), learned
