"""Tokenises a run of text files into shards, and goes on from the last whole shard."""

import io
import json
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import IO, Any

import numpy as np

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data import files
from outlast_core.data.changes import check_shard
from outlast_core.data.documents import read_documents
from outlast_core.data.megatron import index_bytes
from outlast_core.data.prepared import Part, Shard, Tally, Version
from outlast_corpus.encoding import Encoded, chunks

PART_BYTES = 64 * 2**20
PART_FILES = 2000
# A large source gets larger parts rather than more of them.
_PARTS_OF_A_SOURCE = 1024
SHARD_TOKENS = 2**28
_SHARD_DOCUMENTS = 2**22
# Raise it when the same files would give other chunks or tokens.
_REVISION = 1


@dataclass(frozen=True)
class Reader:
    """How files become the chunks that are encoded."""

    settings: object
    """As JSON: what decides the tokens, beside the files and the tokenizer."""
    read: Callable[[str, IO[bytes]], Iterator[Any]]
    group: Callable[[Iterator[Any]], Iterator[list[Any]]]


def text_reader(text_field: str) -> Reader:
    return Reader(text_field, partial(read_documents, text_field=text_field), chunks)


@dataclass
class PartJob:
    """Files that become one or a few shards, whatever the number of workers."""

    name: str
    """Its path in the output: a hash of all that decides its tokens."""
    field: str
    reader: Reader
    files: dict[str, Version]
    tokens: int = 0
    bytes_read: int = 0
    cancelled: bool = False

    @property
    def size(self) -> int:
        return sum(version.size for version in self.files.values())

    @property
    def record(self) -> str:
        return f"{self.name}.json"

    def shard_prefix(self, number: int) -> str:
        return f"{self.name}-{number:04}"

    def until_cancelled[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            if self.cancelled:
                raise CancelledError
            yield item


def split_into_parts(
    field: str, texts: dict[str, Version], reader: Reader, tokenizer_digest: str
) -> list[PartJob]:
    most_bytes = max(PART_BYTES, sum(v.size for v in texts.values()) // _PARTS_OF_A_SOURCE)
    most_files = max(PART_FILES, len(texts) // _PARTS_OF_A_SOURCE)
    groups: list[dict[str, Version]] = []
    size = 0
    for uri, version in texts.items():
        if not groups or size >= most_bytes or len(groups[-1]) >= most_files:
            groups.append({})
            size = 0
        groups[-1][uri] = version
        size += version.size
    jobs = []
    for group in groups:
        listed = [(uri, version.size, version.stamp) for uri, version in group.items()]
        inputs = json.dumps([_REVISION, tokenizer_digest, reader.settings, listed])
        name = f"tokens/{files.new_hash(inputs.encode()).hexdigest()}"
        jobs.append(PartJob(name, field, reader, group))
    return jobs


def tokenise_part(
    job: PartJob, output: str, submit: Callable[[list[Any]], Future[Encoded]], ahead: int
) -> Part:
    """`submit` encodes a chunk in the background, for up to `ahead` chunks at a time."""
    record = storage.join(output, job.record)
    part = work_so_far(record, output)
    job.tokens = sum(shard.tokens for shard in part.shards)
    if part.complete:
        job.bytes_read = job.size
        return part
    hashed: dict[str, Version] = {}
    remaining = islice(_chunks(job, hashed), part.chunks, None)
    encoded = _in_order(map(submit, remaining), ahead)
    for first in encoded:
        prefix = job.shard_prefix(len(part.shards))
        added = _write_shard(job, output, prefix, chain([first], encoded))
        part = Part(
            shards=part.shards + added.shards,
            chunks=part.chunks + added.chunks,
            tally=part.tally + added.tally,
        )
        storage.write(record, part.model_dump_json().encode())
    part = part.model_copy(update={"files": hashed, "complete": True})
    storage.write(record, part.model_dump_json().encode())
    return part


def work_so_far(record: str, output: str) -> Part:
    """Nothing, if any of it is missing or damaged."""
    try:
        part = Part.model_validate_json(storage.read(record))
        for shard in part.shards:
            check_shard(output, shard)
    except FileNotFoundError, ValueError, InputError:
        return Part()
    return part


def _chunks(job: PartJob, hashed: dict[str, Version]) -> Iterator[list[Any]]:
    with files.first_reading(f"{job.field}.uri"):
        yield from job.until_cancelled(job.reader.group(_documents(job, hashed)))


def _documents(job: PartJob, hashed: dict[str, Version]) -> Iterator[Any]:
    for uri, version in job.files.items():
        done, digest = job.bytes_read, files.new_hash()
        opened: AbstractContextManager[IO[bytes]]
        if version.size <= files.BLOCK_BYTES:
            content = storage.read(uri)
            digest.update(content)
            opened = io.BytesIO(content)
        else:
            # A pass of its own, because Parquet is not read from start to end.
            for block in job.until_cancelled(files.blocks(uri)):
                digest.update(block)
            opened = files.reading(uri)
        with opened as file:
            for number, document in enumerate(job.reader.read(uri, file), 1):
                if number % 256 == 0:
                    job.bytes_read = done + file.tell()
                yield document
        hashed[uri] = files.with_digest(version, digest.hexdigest())
        job.bytes_read = done + version.size


def _in_order(futures: Iterator[Future[Encoded]], ahead: int) -> Iterator[Encoded]:
    waiting = deque(islice(futures, ahead))
    while waiting:
        waiting.extend(islice(futures, 1))
        yield waiting.popleft().result()


def _write_shard(job: PartJob, output: str, prefix: str, encoded: Iterator[Encoded]) -> Part:
    """Takes chunks until the shard is full."""
    uri = storage.join(output, prefix)
    digest, ends, tokens, documents = files.new_hash(), [], 0, 0
    samples, tally = 0, Tally()
    with storage.writing(f"{uri}.bin") as file:
        for chunk in encoded:
            content = chunk.ids.tobytes()
            file.write(content)
            digest.update(content)
            ends.append(chunk.document_ends + tokens)
            tokens += len(chunk.ids)
            documents += len(chunk.document_ends)
            job.tokens += len(chunk.ids)
            samples += chunk.samples or 0
            if chunk.tally:
                tally += chunk.tally
            is_full = tokens >= SHARD_TOKENS or documents >= _SHARD_DOCUMENTS
            # An index holds a length in 31 bits, so a huge document has to be cut somewhere.
            if (is_full and tokens in ends[-1]) or tokens >= 4 * SHARD_TOKENS:
                break
    lengths = np.diff(np.concatenate([[0], *ends, [tokens]]))
    index = index_bytes(lengths[lengths > 0], chunk.ids.dtype)
    storage.write(f"{uri}.idx", index)
    shard = Shard(
        prefix=prefix,
        tokens=tokens,
        samples=None if chunk.samples is None else samples,
        longest=None if chunk.samples is None else int(lengths.max()),
        bin=files.with_digest(files.current_version(f"{uri}.bin"), digest.hexdigest()),
        idx=files.with_digest(
            files.current_version(f"{uri}.idx"), files.new_hash(index).hexdigest()
        ),
    )
    return Part(shards=[shard], chunks=len(ends), tally=tally)
