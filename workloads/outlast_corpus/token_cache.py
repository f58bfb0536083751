"""Notes on which outputs hold the tokens of a part. The cache has no tokens of its own, so it
shows no data to those who may read it, and keeps none of an output that was deleted."""

import hashlib
import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Self

from outlast_api.errors import InputError
from outlast_api.job import NO_TOKEN_CACHE, JobSpec
from outlast_api.schema import Record
from outlast_core import storage
from outlast_core.data.prepared import Part
from outlast_core.data.tokenizer import JobTokenizer
from outlast_corpus.parts import PartJob

BESIDE_OUTPUT = ".outlast-tokens"
TROUBLES = (OSError, ValueError, NotImplementedError, InputError, storage.StoreUnavailableError)
"""What a cache or another job's output can raise. None of it may fail this job."""


class Note(Record):
    output: str
    """Its path in the store. A URI could hold a password."""
    checksum: str
    """Of the part's record there, which has those of the shards."""


class TokenCache:
    def __init__(self, output: str, folders: list[str], salt: str, is_named: bool) -> None:
        self._output, self._salt, self._is_named = output, salt, is_named
        self._store, self._path = storage.locate(output)
        # A folder that fails is left alone, or every part would wait for it.
        self._readable, self._writable = set(folders), set(folders)
        self._folders = folders
        self.trouble: str | None = None
        """Why a folder that the spec names is of no use."""

    @classmethod
    def of(cls, spec: JobSpec, tokenizer: JobTokenizer) -> Self:
        named = [] if spec.token_cache in (None, NO_TOKEN_CACHE) else [str(spec.token_cache)]
        folders = named if spec.token_cache else _default_folders(spec.output)
        scheme = "" if storage.is_local(spec.output) else spec.output.partition("://")[0]
        # What a part's name leaves out, because it cannot differ within one job.
        facts = [scheme, version("tokenizers"), tokenizer.text_encoder.to_str()]
        return cls(spec.output, folders, _checksum("\n".join(facts).encode()), bool(named))

    def holders(self, job: PartJob) -> Iterator[tuple[str, Part]]:
        """The other outputs that have this part's record, as it was when they noted it."""
        for uri in self._notes(job):
            found = None
            with suppress(*TROUBLES):
                found = self._follow(uri, job)
            if found:
                yield found

    def note(self, job: PartJob) -> None:
        """Each output has a note of its own, so jobs that race overwrite nothing."""
        for folder in self._writable.copy():
            try:
                record = storage.read(storage.join(self._output, job.record))
                note = Note(output=self._path, checksum=_checksum(record))
                uri = storage.join(folder, self._key(job), self._own_name)
                storage.write(uri, note.model_dump_json().encode())
            except TROUBLES as error:
                self._give_up(self._writable, folder, error)

    def _notes(self, job: PartJob) -> Iterator[str]:
        for folder in filter(self._readable.__contains__, self._folders):
            notes = storage.join(folder, self._key(job))
            try:
                names = storage.names(notes)
            except TROUBLES as error:
                self._give_up(self._readable, folder, error)
                continue
            yield from (storage.join(notes, name) for name in names if name != self._own_name)

    def _follow(self, uri: str, job: PartJob) -> tuple[str, Part] | None:
        if not self._trusts(uri):
            return None
        note = Note.model_validate_json(storage.read(uri))
        if "://" in note.output or "::" in note.output:
            # A note must not send this job to another store.
            return None
        is_local = storage.is_local(self._output)
        holder = note.output if is_local else self._store.unstrip_protocol(note.output)
        try:
            record = storage.read(storage.join(holder, job.record))
        except FileNotFoundError:
            storage.remove(uri)
            return None
        if _checksum(record) != note.checksum:
            return None
        return holder, Part.model_validate_json(record)

    def _trusts(self, note: str) -> bool:
        """In a folder such as /tmp, anyone can write beside an output, though not into it."""
        if self._is_named or not storage.is_local(note):
            return True
        owner = os.lstat(storage.locate(note)[1]).st_uid
        # A network file system may give this job's files to another user.
        return owner == os.geteuid() or owner == os.stat(self._path).st_uid

    def _give_up(self, folders: set[str], folder: str, error: Exception) -> None:
        folders.discard(folder)
        if self._is_named:
            why = "its store is read-only" if isinstance(error, NotImplementedError) else error
            self.trouble = f"spec.tokenCache: going on without it: {why}"

    def _key(self, job: PartJob) -> str:
        return _checksum(f"{self._salt} {job.name}".encode())[:32]

    @property
    def _own_name(self) -> str:
        return f"{_checksum(self._path.encode())[:32]}.json"


def _default_folders(output: str) -> list[str]:
    folders = []
    store, path = storage.locate(output)
    # Nothing lies beside an output that is a whole bucket.
    if parent := posixpath.dirname(path.rstrip("/")):
        beside = parent if storage.is_local(output) else store.unstrip_protocol(parent)
        folders.append(storage.join(beside, BESIDE_OUTPUT))
    with suppress(OSError, RuntimeError):
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        own = Path(os.environ.get("OUTLAST_CACHE_HOME") or caches / "outlast") / "tokens"
        own.mkdir(0o700, parents=True, exist_ok=True)
        folders.append(str(own))
    return folders


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
