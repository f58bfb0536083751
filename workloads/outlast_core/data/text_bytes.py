"""How many bytes of UTF-8 text a row's targets stand for, which bits per byte divides by."""

import json
import re
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from outlast_core import storage
from outlast_core.data.batch import Batch
from outlast_core.data.prepared import PreparedData
from outlast_core.data.tokenizer import size_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PART_OF_A_LETTER = re.compile(r"<0x[89A-F][0-9A-F]>")
_WHOLE_LETTER = "<0x61>"
_NO_TEXT = -1


def tokenizer_file(data: PreparedData, output: str) -> str | None:
    """None unless the job's validation counts bytes. Token shards may come with no tokenizer."""
    is_text = any(shard.samples is None for source in data.validation for shard in source.shards)
    if not (is_text and data.tokenizer):
        return None
    return data.tokenizer_copy or storage.join(output, "tokenizer", "tokenizer.json")


class TextBytes:
    """A special token has no bytes. A token that is part of a letter has those of that part."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        rules, added = json.loads(backend.to_str()), backend.get_added_tokens_decoder()
        special = {number for number, token in added.items() if token.special}
        vocabulary = {k: v for k, v in backend.get_vocab().items() if v not in special}
        # The last place is that of the ids past the tokenizer's, to which `take` clips them.
        places = size_of(backend) + 1
        self._widths: NDArray[np.int64] | None = None
        self._stand_ins = np.full(places, _NO_TEXT)
        if any(_has(rules[part], "ByteLevel") for part in ("pre_tokenizer", "decoder")):
            # It spells each byte as one letter, except in the tokens that were added to it.
            self._widths = np.zeros(places, np.int64)
            for spelling, number in vocabulary.items():
                self._widths[number] = len(spelling.encode() if number in added else spelling)
        for spelling, number in vocabulary.items():
            # Alone, such a byte would decode to the three of U+FFFD.
            is_part = _PART_OF_A_LETTER.fullmatch(spelling)
            self._stand_ins[number] = vocabulary.get(_WHOLE_LETTER, number) if is_part else number

    @classmethod
    def read(cls, uri: str) -> TextBytes:
        """Unlike a job's first reading, this leaves an outage of the store to the caller."""
        from tokenizers import Tokenizer

        return cls(Tokenizer.from_buffer(storage.read(uri)))

    def of_targets(self, batch: Batch) -> NDArray[np.int64]:
        """For each row."""
        if self._widths is not None:
            return np.asarray(self._widths.take(batch.targets, mode="clip").sum(1))
        # Other tokenizers spell a token by what precedes it, as with the space before a word.
        windows = np.concatenate([batch.tokens[:, :1], batch.targets], axis=1)
        rows = self._stand_ins.take(windows, mode="clip").tolist()
        return np.array([self._decoded(row) - self._decoded(row[:1]) for row in rows], np.int64)

    def _decoded(self, ids: list[int]) -> int:
        texts = (list(run) for apart, run in groupby(ids, _NO_TEXT.__eq__) if not apart)
        return sum(len(self._backend.decode(text).encode()) for text in texts)


def _has(rule: Any, kind: str) -> bool:
    """Whether a rule of a tokenizer.json is of this kind, or is a sequence that holds one."""
    if isinstance(rule, dict):
        return rule.get("type") == kind or _has(list(rule.values()), kind)
    return isinstance(rule, list) and any(_has(each, kind) for each in rule)
