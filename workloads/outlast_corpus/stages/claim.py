"""Makes sure that an output folder holds the results of one run, and that no other file is lost."""

import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from outlast_api.errors import InputError
from outlast_api.schema import Record
from outlast_core import storage
from outlast_core.data import files
from outlast_core.data.listing import canonical

WORK, REMOVED = ".work", ".removed"
_CLAIM = ".outlast-corpus.json"
_RESULT = re.compile(r"part-\d{6,}(\.jsonl\.gz|\.parquet|-\d{4}\.(bin|idx))")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
# Raise it when the same inputs and settings would give other results or other work files.
_REVISION = 1


class Claim(Record):
    command: str
    settings: dict[str, Any] = {}
    inputs: str = ""
    """A hash of the files' names and versions."""
    revision: int = _REVISION
    folders: list[str] = [""]
    """Those that results go to."""
    failed: bool = False
    """Whether it stopped at bad input, so that it can never finish."""
    results: list[str] | None = None
    """The files that it made, once it has finished."""
    report: Any = None

    @property
    def key(self) -> str:
        return digest([self.command, self.settings, self.inputs, self.revision])

    def save(self, output: str) -> None:
        storage.write(storage.join(output, _CLAIM), self.model_dump_json().encode())


def digest(value: object) -> str:
    return files.new_hash(json.dumps(value, sort_keys=True).encode()).hexdigest()


def take(output: str, wanted: Claim, reads: Iterable[str], overwrite: bool) -> Claim:
    """The claim that now holds: an earlier one, if that was for the same run."""
    check_apart(output, reads)
    with files.first_reading("output"):
        earlier = _read(output)
        if earlier is None:
            _check_empty(output)
        elif earlier.command != wanted.command:
            raise InputError(f"{output} belongs to `corpus {earlier.command}`; choose another")
        elif earlier.key == wanted.key:
            if earlier.results is None or set(earlier.results) <= set(results_in(output, earlier)):
                return earlier
        elif overwrite or earlier.failed:
            # A kill from here on must not leave a claim that vouches for half of its files.
            earlier.model_copy(update={"results": None, "failed": True, "inputs": ""}).save(output)
            remove_all(output, [WORK, REMOVED, *results_in(output, earlier)])
        else:
            raise InputError(
                f"{output} holds a run with {_difference(earlier, wanted)}; choose another "
                "output, or pass --overwrite to replace it"
            )
        wanted.save(output)
    return wanted


def results_in(output: str, claim: Claim) -> list[str]:
    if claim.command == "tokenizer":
        return [name for name in storage.names(output) if name in _TOKENIZER_FILES]
    return [
        f"{folder}/{name}".lstrip("/")
        for folder in claim.folders
        for name in storage.names(storage.join(output, folder))
        if _RESULT.fullmatch(name)
    ]


def remove_all(output: str, names: list[str]) -> None:
    """A store deletes one file with each request, so many are sent at once."""
    uris = [storage.join(output, name) for name in names]
    with ThreadPoolExecutor(files.CONCURRENT_READS) as pool, storage.reaching(output):
        if storage.is_local(output):
            list(pool.map(storage.remove, uris))
            return
        fs, _ = storage.locate(output)
        found = pool.map(fs.find, (storage.locate(uri)[1] for uri in uris))
        list(pool.map(fs.rm_file, [path for some in found for path in some]))


def check_finished(folder: str) -> None:
    if (claim := _read(folder)) and claim.results is None:
        raise InputError(f"`corpus {claim.command}` has not finished {folder}; run it again")


def _read(folder: str) -> Claim | None:
    uri = storage.join(folder, _CLAIM)
    fs, path = storage.locate(uri)
    with storage.reaching(uri):
        if not fs.isfile(path):
            return None
    try:
        return Claim.model_validate_json(storage.read(uri))
    except ValueError:
        raise InputError(f"{uri} is damaged; remove that folder, or choose another") from None


def _check_empty(output: str) -> None:
    fs, path = storage.locate(output)
    with storage.reaching(output):
        if fs.isfile(path):
            raise InputError(f"{output} is a file; choose a new or empty folder")
    for name in storage.names(output):
        if name in (WORK, REMOVED) or not (name.startswith(".") or name == "lost+found"):
            raise InputError(f"{output} already holds {name}; choose a new or empty folder")


def check_apart(output: str, reads: Iterable[str]) -> None:
    inside = canonical(output).rstrip("/") + "/"
    for uri in reads:
        if f"{canonical(uri)}/".startswith(inside):
            raise InputError(f"output: {output} holds the input {uri}; choose another folder")


def _difference(earlier: Claim, wanted: Claim) -> str:
    if earlier.revision != wanted.revision:
        return "another version of Outlast"
    for name, value in wanted.settings.items():
        if (old := earlier.settings.get(name)) != value:
            return f"{name} {json.dumps(old)}, not {json.dumps(value)}"
    return "other input files, or files that have changed since"
