"""Whether a TSV's quotes enclose cells, as in CSV, or are text, as `cut` and `paste` take them."""

import re
from collections.abc import Iterator
from itertools import chain

from outlast_api.errors import InputError

_LOOKAHEAD_CHARACTERS = 2**20
_QUOTED = r'"(?:[^"]|"")*+"'
_CELL = rf'(?:{_QUOTED}|[^"\t\n]*+)'
_AS_CSV_IS_WRITTEN = re.compile(rf"(?:{_CELL}[\t\n])*+{_CELL}")


def quoted_as_csv(uri: str, lines: Iterator[str], header: str, header_line: int) -> Iterator[str]:
    """The lines after the header. Those from the first quote on decide for the whole file."""
    for number, line in enumerate(lines, header_line + 1):
        if '"' in line and '"' not in header:
            ahead, size = [line], len(line)
            while size < _LOOKAHEAD_CHARACTERS and (following := next(lines, "")):
                ahead.append(following)
                size += len(following)
            is_text = _are_quotes_text(f"{uri}, line {number}", ahead, header.count("\t"))
            yield from map(_quoted if is_text else str, chain(ahead, lines))
            return
        yield line


def _are_quotes_text(place: str, lines: list[str], tabs: int) -> bool:
    rows = [_cells(line) for line in lines if line.strip()]
    if any(len(row) != tabs + 1 for row in rows):
        return False
    if not _AS_CSV_IS_WRITTEN.fullmatch("".join(lines)):
        return True
    if any('""' in cell and re.fullmatch(_QUOTED, cell) for row in rows for cell in row):
        return False
    raise InputError(
        f"{place}: the quotes in {lines[0].strip()!r:.60} may enclose a cell or be text; if they "
        "enclose cells, put the header's names in quotes too, or else save it as CSV or JSON lines"
    )


def _cells(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")


def _quoted(line: str) -> str:
    return "\t".join('"{}"'.format(cell.replace('"', '""')) for cell in _cells(line)) + "\n"
