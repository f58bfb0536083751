"""What each character is, from a table that is filled as characters turn up."""

import sys
import unicodedata

import numpy as np
import xxhash
from numpy.typing import NDArray

# From DIGIT on, a character is part of a word. From HAN on, it is a word by itself.
(_UNSEEN, SPACE, NEWLINE, STOP, WIDE_STOP, SYNTAX, SYMBOL, BROKEN) = range(8)
(DIGIT, LOWER, UPPER, HAN, KANA) = range(8, 13)
KINDS = 13

_LISTED = {
    **dict.fromkeys("\n\r\u2028\u2029", NEWLINE),
    **dict.fromkeys(".!?", STOP),
    **dict.fromkeys("。！？", WIDE_STOP),
    **dict.fromkeys("\\${}[]()=_^<>+*;", SYNTAX),
    "\ufffd": BROKEN,
}
_kinds = np.zeros(sys.maxunicode + 1, np.uint8)
_values = np.zeros(sys.maxunicode + 1, np.uint64)


def look_up(codes: NDArray[np.intp]) -> tuple[NDArray[np.uint8], NDArray[np.uint64]]:
    """Each character's kind, and a hash that ignores case and width. Outside words it is 0."""
    kinds = _kinds.take(codes)
    if not kinds.all():
        for code in np.unique(codes[kinds == _UNSEEN]).tolist():
            kind = _kind_of(chr(code))
            if kind >= DIGIT:
                folded = unicodedata.normalize("NFKC", chr(code)).casefold()
                _values[code] = xxhash.xxh3_64_intdigest(folded.encode())
            _kinds[code] = kind
        kinds = _kinds.take(codes)
    return kinds, _values.take(codes)


def _kind_of(character: str) -> int:
    if character in _LISTED:
        return _LISTED[character]
    if character.isspace():
        return SPACE
    category = unicodedata.category(character)
    if category in ("Cc", "Co", "Cn"):
        return BROKEN
    if category[0] == "N":
        return DIGIT
    if category[0] not in "LM":
        return SYMBOL
    name = unicodedata.name(character, "")
    if name.startswith("CJK"):
        return HAN
    if "HIRAGANA" in name or "KATAKANA" in name:
        return KANA
    return UPPER if category == "Lu" else LOWER
