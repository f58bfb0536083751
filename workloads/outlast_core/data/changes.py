"""Whether the files that a job recorded at its first start are still the same."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from pydantic import ValidationError

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.files import CONCURRENT_READS, blaming, content_digest, current_version
from outlast_core.data.prepared import Part, PreparedData, Shard, Version

_FIX = "restore it, or train to a new output"


def check_unchanged(data: PreparedData, output: str) -> None:
    """Raises InputError for a file that has changed or a shard that is gone."""
    with blaming("spec.output"):
        for name, digest in data.tokenizer_digests.items():
            if content_digest(uri := storage.join(output, "tokenizer", name)) != digest:
                raise changed(uri)
    with ThreadPoolExecutor(CONCURRENT_READS) as pool:
        for source in data.sources + data.validation:
            with blaming(f"{source.field}.uri"):
                list(pool.map(partial(check_shard, output), source.shards))
                parts = [storage.join(output, name) for name in source.parts]
                list(pool.map(_check_text, parts))


def check_shard(output: str, shard: Shard) -> None:
    for uri, recorded in shard.files(output):
        try:
            check_version(uri, recorded, current_version(uri))
        except FileNotFoundError:
            raise vanished(uri) from None


def check_version(uri: str, recorded: Version, found: Version) -> None:
    """A file that was touched or copied has a new stamp, so then its content decides."""
    if found.size != recorded.size:
        raise changed(uri)
    if found.stamp == recorded.stamp:
        return
    if recorded.digest is None:
        raise InputError(
            f"{uri} has changed since the job first started: its ETag or modification time was "
            f"{recorded.stamp} and is {found.stamp}; {_FIX}"
        )
    if content_digest(uri) != recorded.digest:
        raise changed(uri)


def changed(uri: str) -> InputError:
    return InputError(f"{uri} has changed since the job first started; {_FIX}")


def vanished(uri: str) -> InputError:
    return InputError(f"{uri} is gone, and the job trains on it; {_FIX}")


def _check_text(part_uri: str) -> None:
    try:
        part = Part.model_validate_json(storage.read(part_uri))
    except ValidationError:
        raise changed(part_uri) from None
    for uri, recorded in part.files.items():
        # Training needs only the tokens, so the text may be deleted.
        with suppress(FileNotFoundError):
            check_version(uri, recorded, current_version(uri))
