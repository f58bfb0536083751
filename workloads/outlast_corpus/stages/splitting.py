"""Copies the inputs into pieces of even size, which later steps take in parallel.

JSON is not parsed here, so that even one compressed stream can keep many cores busy.
"""

import codecs
import io
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, count
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data import files
from outlast_core.data.documents import read_documents
from outlast_core.data.formats import compression_of, format_of
from outlast_core.data.json_records import json_records
from outlast_core.data.parquet import opened_parquet
from outlast_core.data.prepared import Version
from outlast_core.data.unpacking import naming_damage, unpacked
from outlast_corpus.stages.inputs import check_unchanged
from outlast_corpus.stages.pieces import LINE_BITS, Piece, save_file_names, write_table
from outlast_corpus.stages.stage import Stage

MAX_RECORD_BYTES = 64 * 2**20
LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 2 * 2**20, 64 * 2**20
_PIECES = 128
_PIECE_RECORDS = 2**16
_TASK_FILES = 2000
_BLOCK_BYTES = 2**18


@dataclass(frozen=True)
class _Span:
    """A file, or a range of its bytes or row groups."""

    file: int
    uri: str
    version: Version
    text_field: str
    start: int = 0
    stop: int | None = None


class _Rows(NamedTuple):
    unit: str
    """What `numbers` count: lines, items or rows, from the span's start."""
    numbers: list[int]
    records: pa.Array
    last: int


class _Copied(NamedTuple):
    pieces: list[tuple[str, str, int]]
    """Each one's URI, unit and size."""
    last: int


def split(stage: Stage, skip_bad_records: bool) -> list[Piece]:
    """Where pieces are cut depends on the inputs alone."""
    total = sum(each.size for each in stage.inputs)
    size = min(max(total // _PIECES, LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
    save_file_names(stage.work, [uri for each in stage.inputs for uri in each.files])
    numbers, plan = count(), list[tuple[int, list[_Span]]]()
    for index, each in enumerate(stage.inputs):
        wholes = [_Span(next(numbers), *file, each.text_field) for file in each.files.items()]
        plan += [(index, spans) for spans in _tasks(wholes, size)]
    tasks = [partial(_copy, s, f"{stage.work}/pieces/{n}", size) for n, (_, s) in enumerate(plan)]
    pieces: list[Piece] = []
    before = 0
    for (index, spans), copied in zip(plan, stage.step("reading", tasks, _Copied), strict=True):
        before = before if spans[0].start else 0
        source = replace(stage.inputs[index], files={})
        for found in copied.pieces:
            pieces.append(
                Piece(*found, len(pieces), index, source, before, stage.work, skip_bad_records)
            )
        before += copied.last
    return pieces


def _tasks(wholes: list[_Span], size: int) -> Iterator[list[_Span]]:
    """Small files share a task, and large ones get several."""
    with ThreadPoolExecutor(files.CONCURRENT_READS) as pool:
        large = [whole for whole in wholes if whole.version.size > size]
        ranges = dict(zip(large, pool.map(partial(_ranges, size=size), large), strict=True))
    small: list[_Span] = []
    held = 0
    for whole in wholes:
        if small and (whole in ranges or held >= size // 2 or len(small) >= _TASK_FILES):
            yield small
            small, held = [], 0
        if whole in ranges:
            yield from ([span] for span in ranges[whole])
        else:
            small.append(whole)
            held += whole.version.size
    if small:
        yield small


def _ranges(whole: _Span, size: int) -> list[_Span]:
    kind, total = format_of(whole.uri), whole.version.size
    if compression_of(whole.uri) or kind not in ("json", "parquet"):
        return [whole]
    if kind == "parquet":
        (total,) = naming_damage(whole.uri, _row_groups(whole.uri))
        size = max(total * size // whole.version.size, 1)
    elif _is_array(storage.read(whole.uri, 0, _BLOCK_BYTES)):
        return [whole]
    starts = range(0, total, size)
    return [replace(whole, start=start, stop=min(start + size, total)) for start in starts]


def _row_groups(uri: str) -> Iterator[int]:
    with files.reading(uri) as file, opened_parquet(uri, file) as table:
        yield table.num_row_groups


def _is_array(start: bytes) -> bool:
    return start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def _copy(spans: list[_Span], prefix: str, size: int) -> _Copied:
    pieces: list[tuple[str, str, int]] = []
    held: list[pa.RecordBatch] = []
    unit, last, held_bytes, held_records = "", 0, 0, 0

    def flush() -> None:
        pieces.append((f"{prefix}-{len(pieces)}", unit, held_bytes))
        write_table(pieces[-1][0], pa.Table.from_batches(held))

    for span in spans:
        for rows in naming_damage(span.uri, _read(span)):
            last = rows.last
            if not rows.numbers:
                continue
            places = np.array(rows.numbers, np.uint64) + np.uint64(span.file << LINE_BITS)
            column = pa.Array.from_buffers(pa.uint64(), len(places), [None, pa.py_buffer(places)])
            batch = pa.RecordBatch.from_arrays([column, rows.records], ["place", "record"])
            # A range ends a little past its size, and that rest should not be a piece.
            is_full = held_bytes >= size * 1.25 or held_records >= _PIECE_RECORDS
            if held and (is_full or (rows.unit, batch.schema) != (unit, held[0].schema)):
                flush()
                held, held_bytes, held_records = [], 0, 0
            held.append(batch)
            unit = rows.unit
            held_bytes, held_records = held_bytes + batch.nbytes, held_records + len(batch)
        check_unchanged(span.uri, span.version)
    if held:
        flush()
    return _Copied(pieces, last)


def _read(span: _Span) -> Iterator[_Rows]:
    kind = format_of(span.uri)
    with files.reading(span.uri) as file:
        if kind == "parquet":
            yield from _parquet_rows(span, file)
        elif kind != "json":
            yield _Rows("line", [1], _as_json([_whole_text(span, file)]), 1)
        elif span.stop is None and _starts_array(span.uri, file):
            items = enumerate(json_records(span.uri, file, MAX_RECORD_BYTES), 1)
            for some in batched(items, 64, strict=False):
                records = _as_json([record for _, (_, record) in some])
                yield _Rows("item", [number for number, _ in some], records, some[-1][0])
        else:
            # The `readline` of a store's file takes no limit, and is slow.
            raw: Any = unpacked(span.uri, file)
            yield from _json_lines(span, io.BufferedReader(raw))


def _starts_array(uri: str, file: IO[bytes]) -> bool:
    start = unpacked(uri, file).read(4096)
    file.seek(0)
    return _is_array(start)


def _json_lines(span: _Span, file: IO[bytes]) -> Iterator[_Rows]:
    """A line belongs to the range in which it starts."""
    at, last = span.start, 0
    if at:
        file.seek(at - 1)
        at += len(_rest_of_line(span.uri, file, at)) - 1
    while span.stop is None or at < span.stop:
        block = file.read(_BLOCK_BYTES if span.stop is None else min(_BLOCK_BYTES, span.stop - at))
        if not block:
            return
        if not block.endswith(b"\n"):
            block += _rest_of_line(span.uri, file, at + len(block))
        at += len(block)
        # Files that were joined with `cat` keep their byte-order marks.
        lines = [line.removeprefix(codecs.BOM_UTF8).strip() for line in block.splitlines()]
        numbers = [number for number, line in enumerate(lines, last + 1) if line]
        last += len(lines)
        yield _Rows("line", numbers, _binary(list(filter(None, lines))), last)


def _rest_of_line(uri: str, file: IO[bytes], at: int) -> bytes:
    if len(rest := file.readline(MAX_RECORD_BYTES)) >= MAX_RECORD_BYTES:
        raise _too_long(f"{uri}: the line at byte {at:,}")
    return rest


def _parquet_rows(span: _Span, file: IO[bytes]) -> Iterator[_Rows]:
    with opened_parquet(span.uri, file) as table:
        groups = None if span.stop is None else range(span.start, span.stop)
        last = 0
        for batch in table.iter_batches(256, groups, use_threads=False):
            first, last = last + 1, last + len(batch)
            yield _Rows("row", list(range(first, last + 1)), batch.to_struct_array(), last)


def _whole_text(span: _Span, file: IO[bytes]) -> dict[str, str]:
    uri, text = span.uri, ""
    for document in read_documents(uri, file, span.text_field):
        for block in document:
            text += block
            if len(text) > MAX_RECORD_BYTES:
                raise _too_long(f"{uri}, which is one document,")
    return {"id": uri, span.text_field: text}


def _as_json(records: list[Any]) -> pa.Array:
    lines = (json.dumps(record, ensure_ascii=False) for record in records)
    return _binary([line.encode(errors="backslashreplace") for line in lines])


def _binary(values: list[bytes]) -> pa.Array:
    """`pa.array` would import pandas, if it is there, which takes each worker a second."""
    buffers = np.cumsum([0, *map(len, values)]), b"".join(values)
    return pa.Array.from_buffers(
        pa.large_binary(), len(values), [None, *map(pa.py_buffer, buffers)]
    )


def _too_long(what: str) -> InputError:
    return InputError(
        f"{what} is longer than {MAX_RECORD_BYTES >> 20} MiB; write one document on each line of "
        "a .jsonl file"
    )
