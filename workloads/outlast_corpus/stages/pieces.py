"""A piece is a run of records, each a line of JSON or a row of Parquet, as it was read."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.documents import text_of
from outlast_core.data.json_records import parse_line
from outlast_core.data.parquet import as_text
from outlast_corpus.stages.inputs import Input

# A record's place is its file's number and then its line, so places are in the order of input.
LINE_BITS = 40


@dataclass(frozen=True)
class Piece:
    uri: str
    unit: str
    size: int
    number: int
    input: int
    source: Input
    lines_before: int
    work: str
    skips_bad_records: bool

    def locate(self, place: int) -> tuple[str, int]:
        """The file and line of a record, in any piece."""
        return _file_names(self.work)[place >> LINE_BITS], place % 2**LINE_BITS


class Documents:
    def __init__(self, piece: Piece) -> None:
        self.piece = piece
        table = pa.ipc.open_stream(storage.read(piece.uri)).read_all()
        self.places = np.array(table["place"].to_pylist(), np.uint64) + np.uint64(
            piece.lines_before
        )
        self.is_json = piece.unit != "row"
        self.records = table["record"]
        self.bad: dict[int, str] = {}
        """What is wrong with each record that is skipped. Its text is empty."""
        self.texts = [self._text(*each) for each in enumerate(self._candidates())]

    def record(self, row: int) -> Any:
        if not self.is_json:
            try:
                return self.records[row].as_py()
            except (ValueError, OverflowError) as error:
                raise InputError(f"{self._name(row)}: a value cannot be read ({error})") from None
        line = self.records[row].as_py().decode(errors="surrogateescape")
        return parse_line(*self.locate(row), line)

    def locate(self, row: int) -> tuple[str, int]:
        return self.piece.locate(int(self.places[row]))

    def _name(self, row: int) -> str:
        uri, line = self.locate(row)
        return f"{uri}, {self.piece.unit} {line}"

    def _candidates(self) -> list[Any]:
        """The texts that can be had quickly."""
        field = self.piece.source.text_field
        if self.is_json:
            return [_field_of(line, field) for line in self.records.to_pylist()]
        columns = pa.Table.from_struct_array(self.records)
        with suppress(KeyError, ValueError, OverflowError):
            return list(columns[field].to_pylist())
        return [None] * len(columns)

    def _text(self, row: int, candidate: Any) -> str:
        if isinstance(candidate, str):
            return candidate
        # A job's own reader decides, and words the error.
        field = self.piece.source.text_field
        try:
            record = {field: as_text(candidate)} if type(candidate) is bytes else self.record(row)
            return text_of(record, field, self._name(row))
        except InputError as error:
            if not self.piece.skips_bad_records:
                raise
            self.bad[row] = str(error)
            return ""


def write_table(uri: str, table: pa.Table) -> None:
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    content = pa.BufferOutputStream()
    with pa.ipc.new_stream(content, table.schema, options=options) as writer:
        writer.write_table(table)
    storage.write(uri, content.getvalue().to_pybytes())


def save_file_names(work: str, uris: list[str]) -> None:
    storage.write(storage.join(work, "files"), json.dumps(uris).encode())


@lru_cache(1)
def _file_names(work: str) -> list[str]:
    return list(json.loads(storage.read(storage.join(work, "files"))))


def _field_of(line: bytes, field: str) -> Any:
    try:
        return orjson.loads(line)[field]
    except ValueError, LookupError, TypeError:
        return None
