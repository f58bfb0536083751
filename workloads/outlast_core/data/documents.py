"""The documents in a file of text, JSON or Parquet."""

import bz2
import gzip
import io
import json
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from outlast_api.errors import InputError
from outlast_core.data.formats import Compression, compression_of, format_of

# A line of JSON, or a whole JSON array, has to fit in memory.
MAX_JSON_CHARACTERS = 2**28
_TEXT_BLOCK = 2**20
_DAMAGE = (OSError, gzip.BadGzipFile)
_NOT_UTF8 = "is not UTF-8 text; save it as UTF-8, or if it is compressed, give it that extension"
# Bytes that are not UTF-8 are decoded as surrogates, so that an error can name their line.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")

Document = Iterable[str]
"""A text in blocks, since a file of plain text may be larger than memory."""


def read_documents(uri: str, file: IO[bytes], text_field: str) -> Iterator[Document]:
    """Each document must be read to its end before the next."""
    kind = format_of(uri)
    if kind == "parquet":
        texts = _parquet_texts(uri, file, text_field)
    elif kind == "json":
        texts = _json_texts(uri, file, text_field)
    else:
        yield _naming_damage(uri, _text_blocks(uri, file))
        return
    for text in _naming_damage(uri, texts):
        yield (text,)


def _naming_damage(uri: str, texts: Iterator[str]) -> Iterator[str]:
    try:
        yield from texts
    except (
        EOFError,
        OSError,
        zlib.error,
        lzma.LZMAError,
        pa.ArrowException,
        UnicodeError,
    ) as error:
        # A store's errors have a number. Those of a decompressor have none.
        if isinstance(error, OSError) and (error.errno or type(error) not in _DAMAGE):
            raise
        raise InputError(
            f"{uri} is cut short, damaged, or not what its extension says ({error}); copy it again"
        ) from None


def _unpacked(file: IO[bytes], compression: Compression | None) -> IO[bytes]:
    if compression is None:
        return file
    if not file.read(1):
        raise EOFError("it has no bytes")
    file.seek(0)
    if compression == "zstd":
        # Unlike the zstandard package, Arrow reports a stream that ends early.
        return io.BufferedReader(pa.CompressedInputStream(file, "zstd"))
    opener: Any = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}[compression]
    return cast(IO[bytes], opener(file))


def _decoded(uri: str, file: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(_unpacked(file, compression_of(uri)), "utf-8-sig", "surrogateescape")


def _text_blocks(uri: str, file: IO[bytes]) -> Iterator[str]:
    line = 1
    with _decoded(uri, file) as text:
        while block := text.read(_TEXT_BLOCK):
            if found := _NOT_TEXT.search(block):
                line += block.count("\n", 0, found.start())
                raise InputError(f"{uri}, line {line}: {_NOT_UTF8}")
            line += block.count("\n")
            yield block


def _json_texts(uri: str, file: IO[bytes], text_field: str) -> Iterator[str]:
    """JSON lines are often named .json, so the first character tells them from an array."""
    with _decoded(uri, file) as text:
        numbered = enumerate(iter(lambda: text.readline(MAX_JSON_CHARACTERS + 1), ""), 1)
        # Files that were joined with `cat` keep their byte-order marks.
        stripped = ((number, line.lstrip("\ufeff")) for number, line in numbered)
        lines = ((number, line) for number, line in stripped if line and not line.isspace())
        first = next(lines, None)
        if first is None:
            return
        number, line = first
        if line.lstrip().startswith("["):
            array = _parse(uri, number, line + text.read(MAX_JSON_CHARACTERS + 1 - len(line)))
            for item, record in enumerate(array, 1):
                yield _text_of(record, text_field, f"{uri}, item {item}")
            return
        for number, line in chain([first], lines):
            record = _parse(uri, number, line.rstrip("\n"))
            yield _text_of(record, text_field, f"{uri}, line {number}")


def _parse(uri: str, line: int, content: str) -> Any:
    if len(content) > MAX_JSON_CHARACTERS:
        raise InputError(
            f"{uri}, line {line}: one JSON value has more than {MAX_JSON_CHARACTERS:,} "
            "characters; write one document on each line"
        )
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        if _NOT_TEXT.search(content, 0, error.pos + 2):
            raise InputError(f"{uri}, line {line + error.lineno - 1}: {_NOT_UTF8}") from None
        raise InputError(
            f"{uri}, line {line + error.lineno - 1}, column {error.colno}: not valid JSON "
            f"({error.msg.removesuffix(' at')}); write one whole object on each line, or one "
            "array of objects"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{uri}, line {line}: cannot be read as JSON ({error})") from None


def _text_of(record: Any, text_field: str, place: str) -> str:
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
    with ExitStack() as stack:
        # pandas names a file .parquet.gzip for the compression of its columns.
        is_plain = file.read(4) == b"PAR1"
        file.seek(0)
        if compression_of(uri) and not is_plain:
            # Parquet is read from its end, which a compressed stream cannot do.
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(_unpacked(file, compression_of(uri)), copy)
            file = copy
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        if text_field not in table.schema_arrow.names:
            raise _no_field(uri, text_field, table.schema_arrow.names)
        batches = table.iter_batches(batch_size=256, columns=[text_field], use_threads=False)
        values = chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
        for row, value in enumerate(values, 1):
            # Some writers store strings as plain binary.
            text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
            yield _checked(text, text_field, f"{uri}, row {row}")
