"""Writes the documents that stay, and lists those that go."""

import base64
import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip

from outlast_api.errors import InputError
from outlast_api.schema import Record
from outlast_core import storage
from outlast_corpus.stages.claim import REMOVED, WORK
from outlast_corpus.stages.pieces import Documents, Piece
from outlast_corpus.stages.settings import Format
from outlast_corpus.stages.stage import Stage


@dataclass(frozen=True)
class Writing:
    format: Format | None = None
    """By default Parquet stays Parquet, and all else becomes JSON lines."""
    skip_bad_records: bool = False

    def as_settings(self) -> dict[str, Any]:
        return {"format": self.format, "skipBadRecords": self.skip_bad_records}


class Verdict(NamedTuple):
    reason: str
    detail: str = ""
    rest: str | None = None
    """If the document stays: what is left of its text."""


class Counts(Record):
    """What a stage did to an input."""

    documents: int = 0
    kept: int = 0
    shortened: int = 0
    characters: int = 0
    kept_characters: int = 0
    removed: dict[str, int] = {}

    def __add__(self, other: Counts) -> Counts:
        sums = {name: value + getattr(other, name) for name, value in self if name != "removed"}
        removed = Counter(self.removed) + Counter(other.removed)
        return Counts(**sums, removed=dict(sorted(removed.items())))


def write_all(
    stage: Stage, label: str, pieces: list[Piece], tasks: Sequence[Callable[[], Counts]]
) -> list[Counts]:
    """Runs a task for each piece, and gives the counts of each input."""
    totals, parts = [Counts() for _ in stage.inputs], 0
    for piece, counts in zip(pieces, stage.step(label, tasks, Counts), strict=True):
        totals[piece.input] += counts
        parts += counts.kept > 0
    if parts != len(stage.results()):
        work = storage.join(stage.output, WORK)
        raise InputError(f"parts of {stage.output} were moved; remove {work} and run again")
    return totals


def write_piece(
    documents: Documents, verdicts: dict[int, Verdict], output: str, writing: Writing
) -> Counts:
    piece, texts = documents.piece, documents.texts
    verdicts = verdicts | {row: Verdict("bad_record", why) for row, why in documents.bad.items()}
    rests = {row: each.rest for row, each in verdicts.items() if each.rest is not None}
    kept = [row for row in range(len(texts)) if row not in verdicts or row in rests]
    name = f"part-{piece.number:06}"
    if kept:
        is_json = writing.format == "jsonl" if writing.format else documents.is_json
        suffix, encode = (".jsonl.gz", _json_lines) if is_json else (".parquet", _parquet)
        folder = storage.join(output, piece.source.folder)
        storage.write(storage.join(folder, name + suffix), encode(documents, kept, rests))
    if verdicts:
        storage.write(storage.join(output, REMOVED, f"{name}.csv"), _listed(documents, verdicts))
    return Counts(
        documents=len(texts),
        kept=len(kept),
        shortened=len(rests),
        characters=sum(map(len, texts)),
        kept_characters=sum(len(rests.get(row, texts[row])) for row in kept),
        removed=Counter(each.reason for each in verdicts.values() if each.rest is None),
    )


def _records(documents: Documents, rows: list[int], rests: dict[int, str]) -> list[dict[str, Any]]:
    field = documents.piece.source.text_field
    return [documents.record(row) | {field: rests.get(row, documents.texts[row])} for row in rows]


def _json_lines(documents: Documents, kept: list[int], rests: dict[int, str]) -> bytes:
    """A line that has not changed keeps its bytes."""
    lines = dict(enumerate(documents.records.to_pylist())) if documents.is_json else {}
    changed = list(rests) if documents.is_json else kept
    for row, record in zip(changed, _records(documents, changed, rests), strict=True):
        lines[row] = _dumped(record).encode(errors="backslashreplace")
    return igzip.compress(b"\n".join([*(lines[row] for row in kept), b""]), 2, mtime=0)


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_spelt)


def _spelt(value: Any) -> str:
    """What JSON has no type for: bytes, times and decimals."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _parquet(documents: Documents, kept: list[int], rests: dict[int, str]) -> bytes:
    if documents.is_json:
        records = _records(documents, kept, rests)
        names = dict.fromkeys(name for record in records for name in record)
        table = pa.table({name: _column([each.get(name) for each in records]) for name in names})
    else:
        table = pa.Table.from_struct_array(documents.records).take(kept)
        if rests:
            index = table.column_names.index(documents.piece.source.text_field)
            texts = [rests.get(row, documents.texts[row]) for row in kept]
            table = table.set_column(
                index, table.field(index), [pa.array(texts, table[index].type)]
            )
    return _parquet_bytes(table)


def _parquet_bytes(table: pa.Table) -> bytes:
    content = io.BytesIO()
    pq.write_table(table, content, compression="zstd")
    return content.getvalue()


def _column(values: list[Any]) -> pa.Array:
    """Values that have no Parquet type in common become JSON text."""
    try:
        column = pa.array(values)
        _parquet_bytes(pa.table({"trial": column[:0]}))
    except pa.ArrowException, OverflowError, UnicodeError:
        texts = (None if v is None else json.dumps(v) for v in values)
        return pa.array(texts, pa.string())
    return column


def _listed(documents: Documents, verdicts: dict[int, Verdict]) -> bytes:
    content = io.StringIO()
    table = csv.writer(content, lineterminator="\n")
    table.writerow(["file", "line", "id", "reason", "detail"])
    for row, verdict in sorted(verdicts.items()):
        place = documents.locate(row)
        table.writerow([*place, _id(documents, row), verdict.reason, verdict.detail])
    return content.getvalue().encode(errors="backslashreplace")


def _id(documents: Documents, row: int) -> object:
    try:
        return documents.record(row)["id"]
    except InputError, LookupError, TypeError, ValueError:
        return None
