"""A data file's bytes and text, whatever it is compressed with."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, TypeVar, cast

import pyarrow as pa

from outlast_api.errors import InputError
from outlast_core.data.formats import compression_of

NOT_UTF8 = "is not UTF-8 text; save it as UTF-8, or if it is compressed, give it that extension"
# Bytes that are not UTF-8 are decoded as surrogates, so that an error can name their line.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_DAMAGE = (OSError, gzip.BadGzipFile)

_Item = TypeVar("_Item")


def naming_damage(uri: str, items: Iterator[_Item]) -> Iterator[_Item]:
    try:
        yield from items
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


def unpacked(uri: str, file: IO[bytes]) -> IO[bytes]:
    compression = compression_of(uri)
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


def decoded(uri: str, file: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(unpacked(uri, file), "utf-8-sig", "surrogateescape")
