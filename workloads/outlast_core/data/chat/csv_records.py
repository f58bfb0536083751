"""The records in a CSV file, whose cells may hold messages as JSON or as Python prints them."""

import ast
import csv
import json
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from outlast_api.errors import InputError
from outlast_core.data.chat.layouts import CONVERSATION_KEYS, KEYS, TOOL_KEYS, key_of
from outlast_core.data.unpacking import NOT_TEXT, NOT_UTF8, decoded

_DELIMITERS = ",;\t|"
# A spreadsheet may have a title above its header.
_HEADER_LINES = 20
_LISTS = (*CONVERSATION_KEYS, *TOOL_KEYS, "history")
_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*(["'])(role|content|from|value|messages)\1\s*:""")
_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+(?=\{)""")


def csv_records(uri: str, file: IO[bytes], limit: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record after its place, such as `a.csv, line 3`. One may have `limit` characters."""
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    with decoded(uri, file) as text:
        lines = _lines(uri, text, limit)
        header_line, delimiter, written = _header(uri, lines)
        header = _names(written, delimiter)
        # In a file typed as `a, b`, those spaces are not text.
        is_spaced = f"{delimiter} " in written
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        while True:
            place = f"{uri}, line {header_line + rows.line_num + 1}"
            try:
                row = next(rows, None)
            except csv.Error as error:
                raise InputError(f"{place}: not valid CSV ({error}); check its quotes") from None
            if row is None:
                return
            if any(map(str.strip, row)) and row != header:
                yield place, _record(place, header, row)


def _lines(uri: str, text: IO[str], limit: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
        if NOT_TEXT.search(line):
            raise InputError(f"{uri}, line {number}: {NOT_UTF8}")
        if len(line) > limit:
            raise InputError(f"{uri}, line {number}: it has more than {limit:,} characters")
        yield line


def _header(uri: str, lines: Iterator[str]) -> tuple[int, str, str]:
    """The first line that names a known column: its number, its delimiter and its text."""
    first = ""
    for number, line in enumerate(islice(lines, _HEADER_LINES), 1):
        first = first or line.strip()
        splits = {mark: _names(line, mark) for mark in _DELIMITERS}
        known = {m: [key_of(c) for c in row if key_of(c) in KEYS] for m, row in splits.items()}
        delimiter = max(_DELIMITERS, key=lambda mark: len(known[mark]))
        if len(set(known[delimiter])) < len(known[delimiter]):
            raise InputError(f"{uri}, line {number}: two columns have one name; remove one")
        if known[delimiter]:
            return number, delimiter, line
    if not first:
        return 0, ",", ""
    raise InputError(
        f"{uri} starts with {first!r:.100}, and needs a header that names columns such as "
        "prompt and completion, messages, or chosen and rejected"
    )


def _names(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _record(place: str, header: list[str], row: list[str]) -> dict[str, Any]:
    named = len(header) - next(i for i, name in enumerate(reversed(header)) if name.strip())
    if len(row) < named or any(row[named:]):
        raise InputError(
            f"{place}: it has {len(row)} cells, and the header {named}; put a text that holds "
            "the delimiter or a line end in quotes"
        )
    return {name: _cell(place, name, cell) for name, cell in zip(header, row, strict=False)}


def _cell(place: str, name: str, cell: str) -> Any:
    key = key_of(name)
    holds_messages = key in KEYS and _MESSAGES.match(cell) and _ROLE.search(cell)
    if not (holds_messages or (key in _LISTS and cell.strip())):
        return cell
    try:
        try:
            return json.loads(cell)
        except ValueError:
            return _python_literal(cell)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        raise InputError(f"{place}: {name} is not JSON: {cell!r:.60}; write it as JSON") from None


def _python_literal(cell: str) -> Any:
    """As pandas writes a list, or `datasets` does, with no commas between its objects."""
    cell = _STRING_OR_GAP.sub(lambda found: found[1] or "},", cell)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(cell.strip())
