"""Finds documents that hold thirteen words in a row from a record of an evaluation set."""

import io
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data import files
from outlast_core.data.chat.examples import raw_records
from outlast_corpus.text.characters import DIGIT
from outlast_corpus.text.words import Hashes, Places, Words, blocks

# A shorter field counts if it is there whole, down to the least.
_WORDS, _LEAST_WORDS = 13, 8
_LEAST_NOT_NUMBERS = 5
_SIEVE_BITS = 24


class Evaluations:
    def __init__(self, content: bytes) -> None:
        stored = np.load(io.BytesIO(content))
        self._hashes, self._records = stored["hashes"], stored["records"]
        self._places = stored["places"].tobytes().decode().split("\0")
        self._sieve = np.zeros(2**_SIEVE_BITS, bool)
        self._sieve[_sieved(stored["openings"])] = True

    def overlaps(self, words: Words) -> dict[int, str]:
        """For each document that overlaps a record, that record's place."""
        openings, starts = words.grams(_LEAST_WORDS)
        starts = starts[self._sieve[_sieved(openings)]]
        found: dict[int, int] = {}
        for length in range(_LEAST_WORDS, _WORDS + 1):
            starts = starts[starts + length <= words.firsts[words.documents[starts] + 1]]
            hashes = words.spans(starts, starts + length)
            at = self._hashes.searchsorted(hashes) % len(self._hashes)
            hit = self._hashes[at] == hashes
            documents, records = words.documents[starts[hit]], self._records[at[hit]]
            found |= dict(zip(documents.tolist(), records.tolist(), strict=True))
        return {document: self._places[record] for document, record in found.items()}


def write_index(uris: list[str], index: str) -> None:
    places, texts, owners = list[str](), list[str](), list[int]()
    for uri in uris:
        before = len(texts)
        with files.first_reading("evaluations"), files.reading(uri) as file:
            for place, record in raw_records(uri, file, list):
                # Joined too, for a question whose parts are each too short.
                fields = list(_strings(record))
                texts += (own := dict.fromkeys([*fields, " ".join(fields)]))
                owners += [len(places)] * len(own)
                places.append(place)
        if len(texts) == before:
            raise InputError(f"evaluations: {uri} is empty")
    found = [(*_runs(words), first) for first, words in blocks(texts)]
    hashes, firsts = np.unique(np.concatenate([each[0] for each in found]), return_index=True)
    if not len(hashes):
        raise InputError(f"evaluations: no record has {_LEAST_WORDS} words, so none can be found")
    content = io.BytesIO()
    np.savez(
        content,
        hashes=hashes,
        openings=np.concatenate([each[1] for each in found]),
        records=np.array(owners)[np.concatenate([each[2] + each[3] for each in found])[firsts]],
        places=np.frombuffer("\0".join(places).encode(), np.uint8),
    )
    storage.write(index, content.getvalue())


@lru_cache(1)
def read_index(index: str) -> Evaluations:
    return Evaluations(storage.read(index))


def _runs(words: Words) -> tuple[Hashes, Hashes, Places]:
    """Each run's hash, that of its first words, and its text."""
    _, starts = words.grams(_WORDS)
    short = np.flatnonzero((words.counts >= _LEAST_WORDS) & (words.counts < _WORDS))
    stops = np.append(starts + _WORDS, words.firsts[short + 1])
    starts = np.append(starts, words.firsts[short])
    # Many a text counts from 1 to 13.
    not_numbers = np.append(0, np.cumsum(words.kinds[words.starts] != DIGIT))
    is_telling = not_numbers[stops] - not_numbers[starts] >= _LEAST_NOT_NUMBERS
    starts, stops = starts[is_telling], stops[is_telling]
    openings = words.spans(starts, starts + _LEAST_WORDS)
    return words.spans(starts, stops), openings, words.documents[starts]


def _sieved(hashes: Hashes) -> Hashes:
    return hashes >> np.uint64(64 - _SIEVE_BITS)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
