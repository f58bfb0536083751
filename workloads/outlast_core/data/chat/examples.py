"""The conversations, pairs or prompts in a file."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from outlast_api.errors import InputError
from outlast_core.data.chat.csv_records import csv_records
from outlast_core.data.chat.fields import CONVERSATION_KEYS, KEYS, PROMPT_KEYS, key_of
from outlast_core.data.chat.layouts import Example, prompt_of
from outlast_core.data.chat.messages import Message, Tool
from outlast_core.data.files import reading
from outlast_core.data.formats import format_of, is_csv
from outlast_core.data.json_records import json_records
from outlast_core.data.parquet import as_text, parquet_rows
from outlast_core.data.unpacking import naming_damage

# `tokenizers` needs about a hundred times a text's size in memory.
MAX_RECORD_CHARACTERS = 2**23

Layout = Callable[[Any], Example]
Columns = Callable[[list[str]], list[str]]


class Entry(NamedTuple):
    place: str
    """Such as `a.jsonl, line 3`."""
    example: bytes
    """An `Example` as JSON, in which form it goes to the process that renders it."""


class Prompt(NamedTuple):
    messages: list[Message]
    tools: list[Tool]


def check_name(uri: str) -> None:
    if format_of(uri) not in ("json", "parquet") and not is_csv(uri):
        raise InputError(
            f"{uri} is not named as JSON, JSON lines, CSV or Parquet; rename it, move it away, or "
            "choose files with a glob"
        )


def read_entries(uri: str, file: IO[bytes], layout: Layout) -> Iterator[Entry]:
    return (entry for _, _, entry in read_records(uri, file, layout))


def read_records(
    uri: str, file: IO[bytes], layout: Layout
) -> Iterator[tuple[dict[str, Any], Example, Entry]]:
    """Each as it is written, as it is understood, and as it is passed on."""
    for place, record in raw_records(uri, file, _useful_columns):
        try:
            example = layout(record)
            entry = Entry(place, serialised(example))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        yield record, example, entry


def read_prompts(uri: str) -> Iterator[Prompt]:
    """Each record's messages without its last reply, if it has one."""
    with reading(uri) as file:
        for entry in read_entries(uri, file, prompt_of):
            example = Example(**json.loads(entry.example))
            if not example.conversations[0]:
                raise InputError(f"{entry.place}: it has no prompt")
            yield Prompt(example.conversations[0], example.tools)


def serialised(example: Example) -> bytes:
    try:
        parts = {name: part for name, part in vars(example).items() if name != "keys"}
        text = json.dumps(parts, ensure_ascii=False)
        if len(text) > len(example.conversations) * MAX_RECORD_CHARACTERS:
            raise InputError(f"it has more than {MAX_RECORD_CHARACTERS:,} characters")
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text after {text[max(error.start - 20, 0) : error.start]!r} is not UTF-8, or is "
            "half of a surrogate pair; save the file as UTF-8, or repair the record"
        ) from None
    except (TypeError, RecursionError) as error:
        raise InputError(f"its tools or their calls are not JSON ({error})") from None


def raw_records(uri: str, file: IO[bytes], columns: Columns) -> Iterator[tuple[str, Any]]:
    """Each after its place. `columns` chooses among those of Parquet."""
    check_name(uri)
    return naming_damage(uri, _records(uri, file, columns))


def _records(uri: str, file: IO[bytes], columns: Columns) -> Iterator[tuple[str, Any]]:
    if is_csv(uri):
        return csv_records(uri, file, MAX_RECORD_CHARACTERS)
    if format_of(uri) == "json":
        return json_records(uri, file, MAX_RECORD_CHARACTERS)
    rows = parquet_rows(uri, file, columns)
    return ((place, {key: _plain(cell) for key, cell in row.items()}) for place, row in rows)


def _useful_columns(names: list[str]) -> list[str]:
    """All of them if too few are known, or no prompt, so that an error can name the others."""
    known = [name for name in names if key_of(name) in KEYS]
    has_prompt = any(key_of(name) in (*CONVERSATION_KEYS, *PROMPT_KEYS) for name in known)
    return known if has_prompt and len(known) > 1 else names


def _plain(value: Any) -> Any:
    """Parquet gives every object the keys of all others in its column, as nulls."""
    if isinstance(value, dict):
        return {k: _plain(v) for k, v in value.items() if v is not None or k == "content"}
    if not isinstance(value, list):
        return as_text(value)
    if value and isinstance(value[0], tuple):  # A map.
        return _plain(dict(value))
    return list(map(_plain, value))
