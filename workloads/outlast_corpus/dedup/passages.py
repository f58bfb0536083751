"""Finds runs of whole sentences or lines that have stood before, and cuts them out."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from outlast_corpus.dedup.shuffle import Rows, by_key
from outlast_corpus.text.characters import NEWLINE, SPACE, STOP, WIDE_STOP
from outlast_corpus.text.words import Hashes, Places, Words

PASSAGE = np.dtype(
    [("key", "<u8"), ("place", "<u8"), ("piece", "<u4"), ("start", "<u4"), ("stop", "<u4")]
)
# After a Chinese stop, these still belong to its sentence.
_CLOSING = [ord(mark) for mark in "”’」』）》"]


def keys(words: Words, places: Hashes, least_words: int) -> Rows:
    """The shortest passage of enough words that starts at each sentence, and that ends at each.
    Between them they cover all of any longer passage that is repeated."""
    firsts, characters = _sentences(words)
    every = np.arange(len(firsts))
    starts = np.append(every, firsts.searchsorted(firsts - least_words, "right") - 1)
    stops = np.append(firsts.searchsorted(firsts + least_words), every)
    pairs = np.sort((starts << 32 | stops)[(starts >= 0) & (stops < len(firsts))])
    starts, stops = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], 2**32)
    documents = words.documents[firsts[starts]]
    is_whole = documents == words.documents[firsts[stops] - 1]
    starts, stops, documents = starts[is_whole], stops[is_whole], documents[is_whole]
    rows = np.zeros(len(starts), PASSAGE)
    rows["key"], rows["place"] = words.spans(firsts[starts], firsts[stops]), places[documents]
    rows["start"] = characters[starts] - words.edges[documents]
    rows["stop"] = (
        np.minimum(characters[stops], words.edges[documents + 1]) - words.edges[documents]
    )
    return rows


def find(rows: Rows) -> tuple[Rows, NDArray[np.uint32]]:
    """The repeats, and their pieces."""
    rows, firsts = by_key(rows)
    repeats = rows[firsts != np.arange(len(rows))]
    return repeats, repeats["piece"]


def without(text: str, cuts: Iterable[tuple[int, int]]) -> str:
    """`cuts` are sorted, and may overlap. Of the white space around a cut, the stronger stays."""
    kept: list[str] = []
    at, gap = 0, ""
    for start, stop in [*cuts, (len(text), len(text))]:
        if start > at:
            part = text[at:start]
            if body := part.strip():
                lead = part[: len(part) - len(part.lstrip())]
                kept += [_stronger(gap, lead) if kept else lead * (not at), body]
                gap = ""
            gap = _stronger(gap, part[len(part.rstrip()) :])
        if stop > start:
            cut = text[start:stop]
            gap = _stronger(gap, cut[len(cut.rstrip()) :])
        at = max(at, stop)
    return "".join(kept)


def _stronger(gap: str, other: str) -> str:
    return max(gap, other, key=lambda space: (space.count("\n"), len(space)))


def _sentences(words: Words) -> tuple[Places, Places]:
    """Each sentence's first word and first character, and then the ends."""
    kinds = words.kinds
    is_end = (kinds == NEWLINE) | (kinds == WIDE_STOP)
    is_end[:-1] |= (kinds[:-1] == STOP) & (kinds[1:] == SPACE)
    characters = np.append(0, np.flatnonzero(is_end) + 1)
    firsts = words.starts.searchsorted(characters)
    # What has no word, such as a closing brace, goes with the sentence before it.
    has_word = np.append(firsts[:-1] != firsts[1:], True)
    characters = characters[has_word]
    closes = np.isin(words.codes.take(characters, mode="clip"), _CLOSING)
    characters += closes & (kinds[characters - 1] == WIDE_STOP)
    return firsts[has_word], characters
