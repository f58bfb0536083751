"""The records in a CSV file, or in one with another delimiter."""

import csv
from collections.abc import Iterator, Set
from itertools import islice
from typing import IO, Any, NamedTuple

from outlast_api.errors import InputError
from outlast_core.data.chat.fields import KEYS, key_of
from outlast_core.data.chat.tsv_quotes import quoted_as_csv
from outlast_core.data.formats import is_tsv
from outlast_core.data.unpacking import NOT_TEXT, NOT_UTF8, decoded

_DELIMITERS = ",;\t|"
# A spreadsheet may have a title above its header.
_HEADER_LINES = 20


class Columns(NamedTuple):
    """What tells a file's header."""

    keys: Set[str]
    examples: str


_CHAT = Columns(KEYS, "prompt and completion, messages, or chosen and rejected")


def csv_records(
    uri: str, file: IO[bytes], limit: int, columns: Columns = _CHAT
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record after its place, such as `a.csv, line 3`. One may have `limit` characters."""
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    with decoded(uri, file) as text:
        lines = _lines(uri, text, limit)
        header_line, delimiter, written = _header(uri, lines, columns)
        header = _names(written, delimiter)
        if delimiter == "\t":
            lines = quoted_as_csv(uri, lines, written, header_line)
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
        if found := NOT_TEXT.search(line):
            cause = "has a NUL character, so it " if found[0] == "\0" and number > 1 else ""
            raise InputError(f"{uri}, line {number}: {cause}{NOT_UTF8}")
        if len(line) > limit:
            raise InputError(f"{uri}, line {number}: it has more than {limit:,} characters")
        yield line


def _header(uri: str, lines: Iterator[str], columns: Columns) -> tuple[int, str, str]:
    """The first line that names a known column: its number, its delimiter and its text."""
    first = ""
    # The first wins where a header has one column.
    marks = sorted(_DELIMITERS, key=lambda mark: mark != "\t") if is_tsv(uri) else _DELIMITERS
    for number, line in enumerate(islice(lines, _HEADER_LINES), 1):
        first = first or line.strip()
        splits = {mark: _names(line, mark) for mark in _DELIMITERS}
        known = {m: [k for k in map(key_of, row) if k in columns.keys] for m, row in splits.items()}
        delimiter = max(marks, key=lambda mark: len(known[mark]))
        if len(set(known[delimiter])) < len(known[delimiter]):
            raise InputError(f"{uri}, line {number}: two columns have one name; remove one")
        if known[delimiter]:
            return number, delimiter, line
    if not first:
        return 0, ",", ""
    raise InputError(
        f"{uri} starts with {first!r:.100}, and needs a header that names columns such as "
        f"{columns.examples}"
    )


def _names(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _record(place: str, header: list[str], row: list[str]) -> dict[str, Any]:
    named = len(header) - next(i for i, name in enumerate(reversed(header)) if name.strip())
    if len(row) < named or any(row[named:]):
        raise InputError(
            f"{place}: it has {len(row)} cells, and the header {named}; remove {row[0]!r:.30} if "
            "it starts no record, or put a text that holds the delimiter or a line end in quotes"
        )
    return dict(zip(header, row, strict=False))
