"""Documents to token ids, in chunks of bounded size."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outlast_core.data.documents import Document
from outlast_core.data.megatron import dtype_for
from outlast_core.data.prepared import Tally
from outlast_core.data.tokenizer import JobTokenizer, encoded

# `tokenizers` needs about a hundred times a text's size in memory, so a long text is cut.
PIECE_CHARACTERS = 2**17
CHUNK_CHARACTERS = 2**19
_CHUNK_PIECES = 2**13
# No usual tokenizer joins a letter to the space after it, and few join it to a Chinese stop.
_WORD_ENDS = re.compile(r"[^\W_](?=[ \n])"), re.compile(r"[^\W_](?=[，。])")
# Stands for the text before a piece, so that the piece is not taken for the start of a text.
_LEAD = "a"


class Piece(NamedTuple):
    text: str
    begins_document: bool
    ends_document: bool


@dataclass(frozen=True)
class Encoded:
    ids: NDArray[Any]
    document_ends: NDArray[np.int64]
    """For each document that ends in this chunk, the place after its last token."""
    samples: int | None = None
    """If the documents are conversations: how many samples they make."""
    tally: Tally | None = None


def chunks(documents: Iterable[Document]) -> Iterator[list[Piece]]:
    """Where chunks and pieces are cut depends on the documents alone."""
    chunk: list[Piece] = []
    size = 0
    for document in documents:
        for piece in _pieces(document):
            chunk.append(piece)
            size += len(piece.text)
            if size >= CHUNK_CHARACTERS or len(chunk) >= _CHUNK_PIECES:
                yield chunk
                chunk, size = [], 0
    if chunk:
        yield chunk


def _pieces(document: Document) -> Iterator[Piece]:
    """An empty document has none."""
    text, start, is_first = "", 0, True
    for block in document:
        text, start = text[start:] + block, 0
        while len(text) - start > 2 * PIECE_CHARACTERS:
            limit = start + 2 * PIECE_CHARACTERS
            found = (end.search(text, start + PIECE_CHARACTERS, limit) for end in _WORD_ENDS)
            cut = next((match.end() for match in found if match), limit)
            yield Piece(text[start:cut], is_first, False)
            start, is_first = cut, False
    if text:
        yield Piece(text[start:], is_first, True)


def encode(tokenizer: JobTokenizer, chunk: list[Piece]) -> Encoded:
    dtype = dtype_for(tokenizer.info.size)
    begin, end = np.array(tokenizer.begin_ids, dtype), np.array([tokenizer.info.end_id], dtype)
    if tokenizer.is_bytes:
        bodies = [np.frombuffer(piece.text.encode(), np.uint8) for piece in chunk]
    else:
        bodies = [np.array(ids, dtype) for ids in _piece_ids(tokenizer, chunk)]
    arrays: list[NDArray[Any]] = []
    size, ends = 0, []
    for piece, body in zip(chunk, bodies, strict=True):
        if piece.begins_document and len(begin):
            arrays.append(begin)
            size += len(begin)
        arrays.append(body)
        size += len(body)
        if piece.ends_document:
            arrays.append(end)
            size += 1
            ends.append(size)
    return Encoded(np.concatenate(arrays, dtype=dtype), np.array(ends, np.int64))


def _piece_ids(tokenizer: JobTokenizer, chunk: list[Piece]) -> Iterator[list[int]]:
    texts = [piece.text if piece.begins_document else _LEAD + piece.text for piece in chunk]
    for piece, ids in zip(chunk, _ids(tokenizer, texts), strict=True):
        if piece.begins_document:
            yield ids
            continue
        (lead,) = _ids(tokenizer, [_LEAD])
        lead_stayed_apart = ids[: len(lead)] == lead
        yield ids[len(lead) :] if lead_stayed_apart else _ids(tokenizer, [piece.text])[0]


def _ids(tokenizer: JobTokenizer, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in encoded(tokenizer.text_encoder.encode_batch_fast, texts)]
