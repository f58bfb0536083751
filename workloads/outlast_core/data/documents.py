"""The documents in a file of text, JSON or Parquet."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

from outlast_api.errors import InputError
from outlast_core.data.formats import format_of
from outlast_core.data.json_records import json_records
from outlast_core.data.parquet import as_text, parquet_rows
from outlast_core.data.unpacking import NOT_TEXT, NOT_UTF8, decoded, naming_damage

# A record has to fit in memory.
MAX_JSON_CHARACTERS = 2**28
_TEXT_BLOCK = 2**20

Document = Iterable[str]
"""A text in blocks, since a file of plain text may be larger than memory."""


def read_documents(uri: str, file: IO[bytes], text_field: str) -> Iterator[Document]:
    """Each document must be read to its end before the next."""
    kind = format_of(uri)
    if kind == "parquet":
        texts = _parquet_texts(uri, file, text_field)
    elif kind == "json":
        records = json_records(uri, file, MAX_JSON_CHARACTERS)
        texts = (text_of(record, text_field, place) for place, record in records)
    else:
        yield naming_damage(uri, _text_blocks(uri, file))
        return
    for text in naming_damage(uri, texts):
        yield (text,)


def _text_blocks(uri: str, file: IO[bytes]) -> Iterator[str]:
    line = 1
    with decoded(uri, file) as text:
        while block := text.read(_TEXT_BLOCK):
            if found := NOT_TEXT.search(block):
                line += block.count("\n", 0, found.start())
                raise InputError(f"{uri}, line {line}: {NOT_UTF8}")
            line += block.count("\n")
            yield block


def text_of(record: Any, text_field: str, place: str) -> str:
    if not isinstance(record, dict):
        raise InputError(f'{place}: expected an object such as {{"{text_field}": "..."}}')
    if text_field not in record:
        raise _no_field(place, text_field, list(record))
    return _checked(record[text_field], text_field, place)


def _checked(value: Any, text_field: str, place: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else f"{value!r:.40}"
        raise InputError(
            f"{place}: {text_field!r} is {found}, not a string; repair or remove the record, or "
            "set textField"
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place}: character {error.start + 1} of {text_field!r} is not UTF-8, or is half "
            "of a surrogate pair; save the file as UTF-8, or repair the record"
        ) from None
    return value


def _no_field(place: str, text_field: str, keys: list[str]) -> InputError:
    found = ", ".join(f"{key!r:.60}" for key in keys[:20]) or "none"
    return InputError(
        f"{place}: no field {text_field!r} (found: {found}); set textField to the one that holds "
        "the text"
    )


def _parquet_texts(uri: str, file: IO[bytes], text_field: str) -> Iterator[str]:
    def only_the_text(columns: list[str]) -> list[str]:
        if text_field not in columns:
            raise _no_field(uri, text_field, columns)
        return [text_field]

    for place, row in parquet_rows(uri, file, only_the_text):
        yield _checked(as_text(row[text_field]), text_field, place)
