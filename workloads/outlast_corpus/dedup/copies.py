"""Finds exact copies by a hash, and near ones by MinHash over runs of five words.

A document is a copy if an earlier one is like it. That needs no clusters, so nothing has to see
all documents.
"""

import numpy as np
import xxhash
from numpy.typing import NDArray

from outlast_corpus.dedup.shuffle import Rows, by_key
from outlast_corpus.text.words import Hashes, Words, mixed

SHINGLE_WORDS = 5
_HASHES = 128
# The key of a whole text is odd, and that of a band even. A band's sketch has two bits of each
# of the document's hashes, so that a match is checked without fetching anything.
KEY = np.dtype([("key", "<u8"), ("place", "<u8"), ("piece", "<u4"), ("sketch", "<u8", 4)])
COPY = np.dtype([("key", "<u8"), ("place", "<u8"), ("original", "<u8"), ("is_near", "?")])

_SEEDS = np.array([xxhash.xxh3_64_intdigest(bytes([n])) | 1 for n in range(_HASHES)], np.uint64)
_PERMUTATIONS = _SEEDS.astype(np.uint32)[:, None]
_AT_ONCE = 8


def keys(words: Words, places: Hashes, threshold: float | None) -> Rows:
    """Rows of equal key are in the order of their documents."""
    exact = np.zeros(len(places), KEY)
    digests = b"".join(xxhash.xxh3_128_digest(text.encode()) for text in words.texts)
    exact["sketch"][:, :2] = np.frombuffer(digests, "<u8").reshape(-1, 2)
    exact["key"], exact["place"] = exact["sketch"][:, 0] | np.uint64(1), places
    if threshold is None:
        return exact
    documents, signatures = _signatures(words)
    width = _band_width(threshold)
    bands = _HASHES // width
    weighted = (signatures * _SEEDS)[:, : bands * width].reshape(-1, bands, width)
    near = np.zeros((len(documents), bands), KEY)
    near["key"] = mixed(weighted.sum(axis=2, dtype=np.uint64)) & ~np.uint64(1)
    near["place"] = places[documents, None]
    near["sketch"] = _sketches(signatures)[:, None]
    return np.concatenate([exact, near.ravel()])


def find(rows: Rows, threshold: float) -> tuple[Rows, NDArray[np.uint32]]:
    """The copies, and their pieces. Each row is compared with the first of its key and with the
    one before it, since a template that many share can put a stranger first."""
    rows, firsts = by_key(rows)
    later = np.flatnonzero(firsts != np.arange(len(rows)))
    is_near = rows["key"][later] % 2 == 0
    needed, sketches = np.where(is_near, threshold, 1), rows["sketch"]
    like_first = _similarity(sketches[later], sketches[firsts[later]]) >= needed
    like_last = _similarity(sketches[later], sketches[later - 1]) >= needed
    copies = np.zeros(len(later), COPY)
    copies["place"], copies["is_near"] = rows["place"][later], is_near
    copies["original"] = rows["place"][np.where(like_first, firsts[later], later - 1)]
    is_copy = (like_first | like_last) & (copies["original"] != copies["place"])
    return copies[is_copy], rows["piece"][later[is_copy]]


def best_of_each(copies: Rows) -> Rows:
    """For each document, an exact original before a near one, and an early one before a late."""
    copies = copies[np.lexsort((copies["original"], copies["is_near"], copies["place"]))]
    return copies[np.unique(copies["place"], return_index=True)[1]]


def _signatures(words: Words) -> tuple[NDArray[np.intp], NDArray[np.uint32]]:
    """Of the documents that have a shingle."""
    hashes, starts = words.grams(SHINGLE_WORDS)
    documents = np.flatnonzero(words.counts >= SHINGLE_WORDS)
    edges, shingles = starts.searchsorted(words.firsts[documents]), hashes.astype(np.uint32)
    signatures = np.empty((_HASHES, len(documents)), np.uint32)
    for first in range(0, _HASHES, _AT_ONCE):
        some = slice(first, first + _AT_ONCE)
        np.minimum.reduceat(_PERMUTATIONS[some] * shingles, edges, axis=1, out=signatures[some])
    return documents, np.ascontiguousarray(signatures.T)


def _band_width(threshold: float) -> int:
    """The widest with which a pair at the threshold shares a band nine times in ten."""
    return max(w for w in range(2, 17) if (1 - threshold**w) ** (_HASHES // w) <= 0.1)


def _sketches(signatures: NDArray[np.uint32]) -> Hashes:
    """One bit of every hash in the first half, and another in the second."""
    stirred = signatures * np.uint32(0x9E3779B1)
    bits = np.concatenate([stirred >> 31, stirred >> 30 & 1], axis=1).astype(np.uint8)
    return np.packbits(bits, axis=1).view("<u8")


def _similarity(ours: Hashes, theirs: Hashes) -> NDArray[np.float64]:
    unlike = ours ^ theirs
    differing = np.bitwise_count(unlike[:, :2] | unlike[:, 2:]).sum(axis=1)
    # A quarter of the hashes that differ agree in two bits.
    return np.asarray(1 - differing / (0.75 * _HASHES))
