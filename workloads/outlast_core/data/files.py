"""The versions of data files, and errors that say which field of the spec named them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import xxhash

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.prepared import Version

BLOCK_BYTES = 8 * 2**20
# Requests to a store that are under way at once.
CONCURRENT_READS = 16

# Each fsspec backend has its own name for what changes with a file. The best come first.
_STAMP_KEYS = ("ETag", "etag", "blob_id", "mtime", "LastModified", "last_modified", "Last-Modified")


def version_from_stat(stat: os.stat_result) -> Version:
    return Version(size=stat.st_size, stamp=str(stat.st_mtime_ns))


def version_from_info(info: dict[str, Any]) -> Version:
    stamp = next((info[key] for key in _STAMP_KEYS if info.get(key)), "")
    return Version(size=info.get("size") or 0, stamp=str(stamp).strip('"'))


def current_version(uri: str) -> Version:
    fs, path = storage.locate(uri)
    with storage.reaching(uri):
        if storage.is_local(uri):
            return version_from_stat(os.stat(path))
        return version_from_info(fs.info(path))


def with_digest(version: Version, digest: str) -> Version:
    return version.model_copy(update={"digest": digest})


def new_hash(content: bytes = b"") -> xxhash.xxh3_64:
    return xxhash.xxh3_64(content)


@contextmanager
def reading(uri: str) -> Iterator[IO[bytes]]:
    fs, path = storage.locate(uri)
    with storage.reaching(uri), fs.open(path, "rb", block_size=BLOCK_BYTES) as file:
        yield file


def blocks(uri: str) -> Iterator[bytes]:
    with reading(uri) as file:
        while block := file.read(BLOCK_BYTES):
            yield block


def content_digest(uri: str) -> str:
    digest = new_hash()
    for block in blocks(uri):
        digest.update(block)
    return digest.hexdigest()


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Puts `field` before an InputError, and makes one of a missing file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{field}: {error}") from None
    except FileNotFoundError as error:
        raise InputError(f"{field}: {error.filename or error} does not exist") from None


@contextmanager
def first_reading(field: str) -> Iterator[None]:
    """`blaming`, where a refusal is the user's mistake too. Later, it may be a key that expired."""
    with blaming(field):
        try:
            yield
        except storage.StoreUnavailableError as error:
            if not error.refused:
                raise
            raise InputError(f"no access to {error}") from None
