"""Finished runs from CSV files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from outlast_api.errors import InputError
from outlast_core.data import files
from outlast_core.data.chat.csv_records import Columns, csv_records
from outlast_core.data.chat.fields import key_of
from outlast_core.data.unpacking import naming_damage
from outlast_core.scaling.measurements import Measurement, Measurements, SizeName

MAX_ROWS = 100_000
_LINE_CHARACTERS = 2**16
_NUMBERS = ("flops", "params", "flopsPerToken", "tokens", "loss", "batchTokens", "learningRate")
_COLUMNS = Columns({*map(key_of, _NUMBERS)}, "flops, params or flopsPerToken, tokens and loss")
_FLOPS_PER_PARAMETER = 6
_LARGEST = 1e40
_VALUES_SHOWN = 8

Row = dict[str, str]


def read_tables(uris: Sequence[str], where: Mapping[str, str]) -> Measurements:
    """`where` keeps the rows that have these values in these columns."""
    rows = [each for uri in uris for each in _rows(uri)]
    for column, value in where.items():
        rows = _matching(rows, column, value)
    scaled = all(row.get(key_of("flopsPerToken")) for _, row in rows)
    size_name: SizeName = "flopsPerToken" if scaled else "params"
    runs, notes = [], []
    for place, row in rows:
        if _cell(place, row, "loss").lower().lstrip("+-") in ("", "nan", "inf", "infinity"):
            notes.append(f"{place}: left out, since it has no finite loss")
        else:
            runs.append((_measurement(place, row, size_name), row))
    _check_one_study(runs)
    return Measurements([run for run, _ in runs], size_name, "loss", notes)


def _rows(uri: str) -> Iterator[tuple[str, Row]]:
    with files.reading(uri) as file:
        records = naming_damage(uri, csv_records(uri, file, _LINE_CHARACTERS, _COLUMNS))
        rows = list(islice(records, MAX_ROWS + 1))
    if not rows or len(rows) > MAX_ROWS:
        raise InputError(f"{uri} has {f'more than {MAX_ROWS:,}' if rows else 'no'} rows")
    for place, row in rows:
        yield place, {key_of(name): text.strip() for name, text in row.items()}


def _matching(rows: list[tuple[str, Row]], column: str, value: str) -> list[tuple[str, Row]]:
    found = [(place, row) for place, row in rows if _cell(place, row, column) == value]
    if not found:
        values = _some({row[key_of(column)] for _, row in rows})
        raise InputError(f"--where {column}={value}: no row has that; there are {values}")
    return found


def _measurement(place: str, row: Row, size_name: SizeName) -> Measurement:
    def optional(column: str) -> float | None:
        return _number(place, row, column) if row.get(key_of(column)) else None

    size = _number(place, row, size_name)
    each_token = size * (_FLOPS_PER_PARAMETER if size_name == "params" else 1)
    flops = optional("flops") or each_token * _number(place, row, "tokens")
    tokens, loss = optional("tokens") or flops / each_token, _number(place, row, "loss")
    settings = optional("batchTokens"), optional("learningRate")
    return Measurement(place, flops, size, tokens, loss, *settings)


def _cell(place: str, row: Row, column: str) -> str:
    if key_of(column) not in row:
        other = " or flopsPerToken" if column == "params" else ""
        raise InputError(f"{place}: there is no column {column}{other}; it has {_some({*row})}")
    return row[key_of(column)]


def _number(place: str, row: Row, column: str) -> float:
    text = _cell(place, row, column)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 1 / _LARGEST < number < _LARGEST:
        raise InputError(
            f"{place}: {column} should be a positive number such as 2.5 or 1e17, not {text!r:.40}"
        )
    return number


def _check_one_study(runs: list[tuple[Measurement, Row]]) -> None:
    """A fit through several corpora or recipes at once would describe none of them."""
    first_at: dict[tuple[float | None, ...], Row] = {}
    mixed: set[str] = set()
    for run, row in runs:
        first = first_at.setdefault((run.flops, run.size, run.batch_tokens, run.learning_rate), row)
        mixed |= {key for key, text in row.items() if text != first.get(key)}
    choices = []
    for key in sorted(mixed - _COLUMNS.keys - {"seed"}):
        values = {row.get(key, "") for _, row in runs}
        # Not a run's own name, or another of its results.
        if len(values) <= len(runs) / 3:
            choices.append(f"--where {key}=VALUE ({_some(values)})")
    if choices:
        raise InputError(f"the rows hold several studies; choose one with {' and '.join(choices)}")


def _some(values: set[str]) -> str:
    shown = [f"{value:.40}" for value in sorted(values)[:_VALUES_SHOWN]]
    return ", ".join(shown) + ", …" * (len(values) > _VALUES_SHOWN)
