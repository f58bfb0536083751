"""`outlast corpus dedup`. Whole documents go first, so that a passage's first copy is in a
document that stays."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outlast_core import storage
from outlast_corpus.dedup import copies, passages
from outlast_corpus.dedup.shuffle import Group, Rows, Run, gather, read_group, write_run
from outlast_corpus.stages.inputs import Input
from outlast_corpus.stages.pieces import Documents, Piece
from outlast_corpus.stages.results import Counts, Verdict, Writing, write_all, write_piece
from outlast_corpus.stages.settings import DedupSettings
from outlast_corpus.stages.splitting import split
from outlast_corpus.stages.stage import Session, Stage
from outlast_corpus.text.words import blocks

type Finder = Callable[[Rows], tuple[Rows, NDArray[np.uint32]]]


def deduplicate(
    inputs: list[Input], output: str, settings: DedupSettings, writing: Writing, session: Session
) -> list[Counts]:
    stage = Stage("dedup", inputs, output, settings.model_dump() | writing.as_settings(), session)
    return stage.complete(partial(_steps, stage, settings, writing), list[Counts])


def _steps(stage: Stage, settings: DedupSettings, writing: Writing) -> list[Counts]:
    pieces = split(stage, writing.skip_bad_records)
    runs = stage.step("hashing", [partial(_hash, piece, settings) for piece in pieces], Run)
    find = partial(copies.find, threshold=settings.threshold)
    copied = _match(stage, "copies", runs, find, copies.KEY, copies.COPY, len(pieces))
    listing = [
        partial(_passages_that_count, piece, copied.get(piece.number))
        for piece in pieces
        if _cuts_passages(piece, settings)
    ]
    runs, row = stage.step("listing passages", listing, Run), passages.PASSAGE
    repeated = _match(stage, "repeats", runs, passages.find, row, row, len(pieces))
    tasks = [
        partial(_write, p, copied.get(p.number), repeated.get(p.number), stage.output, writing)
        for p in pieces
    ]
    return write_all(stage, "writing", pieces, tasks)


def _cuts_passages(piece: Piece, settings: DedupSettings) -> bool:
    """A program does not work with a part cut out."""
    return settings.passages and piece.source.kind != "code"


def _hash(piece: Piece, settings: DedupSettings) -> Run:
    documents, threshold = Documents(piece), settings.threshold if settings.near else None
    whole, parts = [], []
    for first, words in blocks(documents.texts):
        places = documents.places[first : first + len(words.texts)]
        whole.append(copies.keys(words, places, threshold))
        if _cuts_passages(piece, settings):
            parts.append(passages.keys(words, places, settings.passage_words))
    if parts:
        storage.write(f"{piece.uri}.passages", np.concatenate(parts).tobytes())
    rows = _apart_from(np.concatenate(whole), documents.places[list(documents.bad)])
    rows["piece"] = piece.number
    return write_run(f"{piece.uri}.keys", rows)


def _passages_that_count(piece: Piece, copied: str | None) -> Run:
    rows = _rows(f"{piece.uri}.passages", passages.PASSAGE)
    rows = _apart_from(rows, _rows(copied, copies.COPY)["place"])
    rows["piece"] = piece.number
    return write_run(f"{piece.uri}.passage-keys", rows)


def _apart_from(rows: Rows, places: NDArray[np.uint64]) -> Rows:
    return rows.compress(~np.isin(rows["place"], places))


def _match(
    stage: Stage,
    name: str,
    runs: list[Run],
    find: Finder,
    given: np.dtype[Any],
    found: np.dtype[Any],
    pieces: int,
) -> dict[int, str]:
    """For each piece in which something is found, the file that says what."""
    bits, folder = max(pieces.bit_length(), 1), storage.join(stage.work, name)
    finding = [
        partial(_find, group, given, find, bits, f"{folder}/found-{number}")
        for number, group in enumerate(gather(stage, f"keys of {name}", runs, given))
    ]
    groups = gather(stage, name, stage.step(f"finding {name}", finding, Run), found, bits)
    tasks = [partial(_hand_back, group, found, bits, folder) for group in groups]
    handed = stage.step(f"collecting {name}", tasks, list[int])
    return {piece: f"{folder}/{piece}" for some in handed for piece in some}


def _find(group: Group, dtype: np.dtype[Any], find: Finder, bits: int, uri: str) -> Run:
    found, pieces = find(read_group(group, dtype))
    found["key"] = pieces.astype(np.uint64) << np.uint64(64 - bits)
    return write_run(uri, found)


def _hand_back(group: Group, dtype: np.dtype[Any], bits: int, folder: str) -> list[int]:
    rows = read_group(group, dtype)
    rows = rows.take(rows["key"].argsort())
    pieces, starts = np.unique(rows["key"] >> np.uint64(64 - bits), return_index=True)
    for piece, own in zip(pieces, np.split(rows, starts[1:]), strict=True):
        storage.write(f"{folder}/{piece}", own.tobytes())
    return list(pieces.tolist())


def _rows(uri: str | None, dtype: np.dtype[Any]) -> Rows:
    return np.frombuffer(storage.read(uri) if uri else b"", dtype)


def _write(
    piece: Piece, copied: str | None, repeated: str | None, output: str, writing: Writing
) -> Counts:
    documents, verdicts = Documents(piece), {}
    rows = {place: row for row, place in enumerate(documents.places.tolist())}
    for _, place, original, is_near in copies.best_of_each(_rows(copied, copies.COPY)).tolist():
        reason = "near_copy" if is_near else "exact_copy"
        verdicts[rows[place]] = Verdict(reason, "of {}:{}".format(*piece.locate(original)))
    repeats = _rows(repeated, passages.PASSAGE)[["place", "start", "stop"]].tolist()
    for place, cuts in groupby(sorted(repeats), itemgetter(0)):
        text = documents.texts[rows[place]]
        rest = passages.without(text, (cut[1:] for cut in cuts))
        detail = f"{len(text) - len(rest)} of {len(text)} characters"
        reason = "shortened" if rest else "repeated_passages"
        verdicts[rows[place]] = Verdict(reason, detail, rest or None)
    return write_piece(documents, verdicts, output, writing)
