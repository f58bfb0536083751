"""Rules of quality and repetition, after Gopher's, with limits for Chinese, code and mathematics.

Each is measured for a whole block of documents at once.
"""

from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast_corpus.stages.settings import Kind
from outlast_corpus.text import characters as c
from outlast_corpus.text.words import Hashes, Places, Words

type Flags = NDArray[np.bool_]
type Shares = NDArray[np.floating[Any]]

RULES = (
    *("too_short", "garbled", "few_letters", "random_characters", "markup", "minified"),
    *("repeated_lines", "repeated_phrases", "repeated_word"),
    *("short_lines", "ellipses", "hashtags", "language", "long_words", "no_function_words"),
)
_FUNCTION_WORDS = (
    "the be is are was were to of and a an in that have has had with for it on as at by from this "
    "not or we you he she they i but if "
    "的了是在有和不也之而于於为為与與其以这這我他你就都及等"
)


class Measures:
    def __init__(self, words: Words, kind: Kind) -> None:
        self.words, self._kind = words, kind
        count = len(words.texts)
        offsets = np.repeat(np.arange(count) * c.KINDS, np.diff(words.edges))
        self._kinds = np.bincount(offsets + words.kinds, None, count * c.KINDS).reshape(count, -1)
        self._visible = np.diff(words.edges) - self.count(c.SPACE, c.NEWLINE)

    def count(self, *kinds: int) -> Places:
        return np.asarray(self._kinds[:, kinds].sum(axis=1))

    @cached_property
    def is_prose(self) -> Flags:
        """Code and mathematics show by their brackets and operators."""
        if self._kind != "auto":
            return np.full(len(self.words.texts), self._kind == "text")
        return _share(self.count(c.SYNTAX), self._visible) < 0.04

    def before_language(self, least_words: int) -> dict[str, Flags]:
        """The documents that fail each rule."""
        words, prose = self.words, self.is_prose
        letters = self.count(c.LOWER, c.UPPER, c.HAN, c.KANA)
        lines, repeated_lines = self._lines()
        is_code, is_long = self._kind == "code", words.counts >= 20
        return {
            "too_short": words.counts < np.where(prose, least_words, least_words // 2),
            "garbled": _share(self.count(c.BROKEN) + self._misdecoded(), self._visible) > 0.01,
            "few_letters": _share(letters, self._visible) < np.where(prose, 0.4, 0.15),
            "random_characters": _share(self._switches(), letters + self.count(c.DIGIT)) > 0.2,
            "markup": (_share(self._occurrences("</"), words.counts) > 0.06) & (not is_code),
            "minified": (_share(self._visible, lines) > 500) & is_code,
            "repeated_lines": _share(repeated_lines, words.counts) > np.where(prose, 0.3, 0.6),
            "repeated_phrases": self._repeated_phrases() > np.where(prose, 0.4, 0.75),
            "repeated_word": is_long & (self._commonest_word() > np.where(prose, 0.25, 0.4)),
            "short_lines": prose & (lines >= 10) & (words.counts < 3.5 * lines),
            "ellipses": prose & (lines >= 4) & (self._cut_off_lines() > 0.5 * lines),
            "hashtags": prose & (_share(self._hashtags(), words.counts) > 0.1),
        }

    def after_language(self, is_english_or_chinese: Flags) -> dict[str, Flags]:
        words, applies = self.words, is_english_or_chinese & self.is_prose
        common = words.total(words.documents[np.isin(words.hashes, _function_words())])
        return {
            "long_words": applies & (_share(self.count(c.LOWER, c.UPPER), words.counts) > 12),
            "no_function_words": applies & (words.counts >= 50) & (common < 0.01 * words.counts),
        }

    def _occurrences(self, *texts: str) -> Places:
        return np.array([sum(map(text.count, texts)) for text in self.words.texts])

    def _misdecoded(self) -> Places:
        """UTF-8 that was read as Latin-1 or Windows-1252, as in Ã© and â€™."""
        codes = self.words.codes
        leads = np.flatnonzero((codes >= 0xC2) & (codes <= 0xEF))
        after = codes[leads + 1]
        is_wrong = ((after >= 0x80) & (after < 0xC0) & (after != 0xA0)) | (after == ord("€"))
        return np.diff(leads[is_wrong].searchsorted(self.words.edges))

    def _switches(self) -> Places:
        """From small letters to capitals, and between letters and digits, as in Base64."""
        before, after = self.words.kinds[:-1], self.words.kinds[1:]
        in_word = (before >= c.DIGIT) & (before < c.HAN) & (after >= c.DIGIT) & (after < c.HAN)
        is_capitalised = (before == c.UPPER) & (after == c.LOWER)
        return self.words.count_characters(in_word & (before != after) & ~is_capitalised)

    def _hashtags(self) -> Places:
        words = self.words
        return words.total(words.documents[words.codes[words.starts - 1] == ord("#")])

    def _cut_off_lines(self) -> Places:
        words = self.words
        ends = np.flatnonzero(words.kinds == c.NEWLINE)
        ends -= words.codes[ends - 1] == ord("\r")
        last, before = words.codes[ends - 1], words.codes[np.maximum(ends - 2, 0)]
        is_cut = (last == ord("…")) | ((last == ord(".")) & (before == last))
        return np.diff(np.unique(ends[is_cut]).searchsorted(words.edges))

    def _lines(self) -> tuple[Places, Places]:
        """How many lines have words, and how many words are in lines that have stood before."""
        words = self.words
        ends = words.starts.searchsorted(np.flatnonzero(words.kinds == c.NEWLINE))
        stops = ends[np.diff(ends, prepend=0) > 0]
        starts = np.append(0, stops)[:-1]
        documents = words.documents[starts]
        keys = _keyed(documents, words.spans(starts, stops))
        order = keys.argsort()
        again = order[1:][np.diff(keys[order]) == 0]
        return words.total(documents), words.total(documents[again], (stops - starts)[again])

    def _repeated_phrases(self) -> Shares:
        """The share of runs of ten words that have stood before."""
        hashes, starts = self.words.grams(10)
        keys = np.sort(_keyed(self.words.documents[starts], hashes))
        again = _documents_of(keys[1:][np.diff(keys) == 0])
        return _share(self.words.total(again), self.words.counts - 9)

    def _commonest_word(self) -> Shares:
        keys = np.sort(_keyed(self.words.documents, self.words.hashes))
        starts = np.flatnonzero(np.diff(keys, prepend=~keys[:1]))
        most = np.zeros(len(self.words.texts), np.intp)
        np.maximum.at(most, _documents_of(keys[starts]), np.diff(starts, append=len(keys)))
        return _share(most, self.words.counts)


def _share(part: NDArray[Any], whole: NDArray[Any]) -> Shares:
    return np.asarray(part / np.maximum(whole, 1))


def _keyed(documents: Places, hashes: Hashes) -> Hashes:
    """The document above the hash, so that one sort serves a block."""
    return documents.astype(np.uint64) << np.uint64(46) | hashes >> np.uint64(18)


def _documents_of(keys: Hashes) -> Places:
    return (keys >> np.uint64(46)).astype(np.intp)


@cache
def _function_words() -> Hashes:
    return Words([_FUNCTION_WORDS]).hashes
