"""A data file's bytes and text, whatever it is compressed with."""

import io
import re
from collections.abc import Iterator
from compression import bz2, gzip, lzma, zlib, zstd
from typing import IO, Any, cast

from outlast_api.errors import InputError
from outlast_core.data.formats import compression_of

try:
    from pyarrow import ArrowException
except ImportError:  # A plain install reads CSV files too, and no Parquet.
    ArrowException = EOFError

NOT_UTF8 = "is not UTF-8 text; save it as UTF-8, or if it is compressed, give it that extension"
# Bytes that are not UTF-8 are decoded as surrogates, so that an error can name their line.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_DAMAGE = (OSError, gzip.BadGzipFile)


def naming_damage[Item](uri: str, items: Iterator[Item]) -> Iterator[Item]:
    try:
        yield from items
    except (
        EOFError,
        OSError,
        zlib.error,
        lzma.LZMAError,
        zstd.ZstdError,
        ArrowException,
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
    codec: Any = {"gzip": gzip, "bz2": bz2, "xz": lzma, "zstd": zstd}[compression]
    return cast(IO[bytes], codec.open(file))


def decoded(uri: str, file: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(unpacked(uri, file), "utf-8-sig", "surrogateescape")
