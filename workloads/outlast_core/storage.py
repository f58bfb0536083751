"""Files at any fsspec URI, with writes that are whole or absent."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from outlast_api.errors import InputError, OutlastError
from outlast_core.credentials import refusal_in

# S3 allows 10,000 parts, so this bounds a file at about 330 GB.
_PART_BYTES = 32 * 2**20

# Many stores refuse the checksums that botocore adds since 1.36. Without them a request's
# signature covers a SHA-256 of its body, so damage on the way is still found.
os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
os.environ.setdefault("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_required")


class StoreUnavailableError(OutlastError):
    """A store did not answer, or answered with an error that may pass."""

    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused
        """Whether the credentials are missing or wrong, which waiting seldom cures."""


def locate(uri: str) -> tuple[Any, str]:
    """The file system of `uri`, and its path there."""
    if "://" not in uri:
        return LocalFileSystem(), os.path.abspath(uri)
    try:
        # Some file systems connect, or open an archive, at once.
        with reaching(uri):
            # A cached listing would hide what other processes write.
            fs, path = fsspec.core.url_to_fs(uri, use_listings_cache=False)
    except (ValueError, ImportError) as error:
        raise InputError(f"cannot open {uri}: {error}") from None
    return fs, path


def is_local(uri: str) -> bool:
    return isinstance(locate(uri)[0], LocalFileSystem)


def join(uri: str, *names: str) -> str:
    return "/".join([uri.rstrip("/"), *names])


def read(uri: str, start: int | None = None, end: int | None = None) -> bytes:
    """Raises FileNotFoundError only if the store says that there is no such file."""
    fs, path = locate(uri)
    with reaching(uri):
        return bytes(fs.cat_file(path, start=start, end=end))


def names(folder: str) -> list[str]:
    """What a folder holds, sorted; nothing if it does not exist."""
    fs, path = locate(folder)
    try:
        with reaching(folder):
            paths = fs.ls(path, detail=False)
    except FileNotFoundError:
        return []
    inside = (entry.rstrip("/") for entry in paths if entry.rstrip("/") != path.rstrip("/"))
    return sorted({entry.rsplit("/", 1)[-1] for entry in inside})


@contextmanager
def writing(uri: str) -> Iterator[IO[bytes]]:
    """A file that appears at `uri` only if the block ends without an error."""
    fs, path = locate(uri)
    with reaching(uri):
        if isinstance(fs, LocalFileSystem):
            with _local_draft(Path(path), replace=True) as draft:
                yield draft
            return
        file = fs.open(path, "wb", block_size=_PART_BYTES)
        try:
            yield file
            file.close()
        except BaseException:
            # Closing, even by the garbage collector, would publish a short object.
            file.closed = True
            file.discard()
            raise


def write(uri: str, content: bytes) -> None:
    with writing(uri) as file:
        file.write(content)


def upload(source: Path, uri: str) -> None:
    with source.open("rb") as original, writing(uri) as copy:
        shutil.copyfileobj(original, copy, _PART_BYTES)


def copy_within(source: str, target: str) -> None:
    """Has a store copy one of its own objects, whose bytes then do not pass through here."""
    fs, path = locate(source)
    with reaching(target):
        fs.cp_file(path, locate(target)[1])


def in_one_store(uri: str, other: str) -> bool:
    """Whether `copy_within` may be tried."""
    return not is_local(uri) and uri.partition("://")[0] == other.partition("://")[0]


def copy(source: str, target: str) -> None:
    if in_one_store(source, target):
        # Not every store copies, or copies between buckets.
        with suppress(StoreUnavailableError):
            return copy_within(source, target)
    fs, path = locate(source)
    with reaching(source), fs.open(path, "rb") as original, writing(target) as duplicate:
        return shutil.copyfileobj(original, duplicate, _PART_BYTES)


def create(uri: str, content: bytes) -> bool:
    """Writes `uri` only if it is absent. Returns whether it then holds `content`."""
    fs, path = locate(uri)
    try:
        with reaching(uri):
            if isinstance(fs, LocalFileSystem):
                with _local_draft(Path(path), replace=False) as draft:
                    draft.write(content)
            else:
                fs.pipe_file(path, content, mode="create")
    except (StoreUnavailableError, FileNotFoundError) as error:
        # Stores word a refusal in many ways, and a write whose answer was lost may have landed.
        try:
            return read(uri) == content
        except FileNotFoundError:
            raise error from None
    return True


def remove(uri: str) -> None:
    """Removes a file, or a folder with all that it holds."""
    fs, path = locate(uri)
    with reaching(uri):
        if isinstance(fs, LocalFileSystem):
            if fs.exists(path):
                fs.rm(path, recursive=True)
            return
        # One by one, because s3fs's bulk delete swallows errors, and needs a checksum on which
        # stores and botocore do not agree.
        for file in fs.find(path):
            fs.rm_file(file)


def remove_drafts(folder: str) -> None:
    """Removes the half-written files that killed writers have left below a local folder."""
    if is_local(folder):
        with reaching(folder):
            for draft in list(Path(locate(folder)[1]).rglob(".*." + "[0-9a-f]" * 32)):
                draft.unlink(missing_ok=True)


@contextmanager
def reaching(uri: str) -> Iterator[None]:
    """Turns the errors of a store's client into StoreUnavailableError."""
    try:
        yield
    except OutlastError:
        raise
    except Exception as error:
        if refusal := refusal_in(error):
            # Without its cause, whose text may hold a secret.
            raise StoreUnavailableError(f"{uri}: {refusal.words}", refusal.is_lasting) from None
        client = type(error).__module__.partition(".")[0] in ("botocore", "aiobotocore", "aiohttp")
        if client or (isinstance(error, OSError) and not isinstance(error, FileNotFoundError)):
            refused = isinstance(error, PermissionError)
            raise StoreUnavailableError(f"{uri}: {error}", refused) from error
        raise


@contextmanager
def _local_draft(path: Path, replace: bool) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        # Unlike a check followed by a rename, link refuses an existing name atomically.
        (os.replace if replace else os.link)(draft, path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    finally:
        draft.unlink(missing_ok=True)
