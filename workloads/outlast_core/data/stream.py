"""A source's shards as one stream of tokens, read by range."""

import math
import os
import time
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from outlast_core import storage
from outlast_core.data.changes import changed, check_version, vanished
from outlast_core.data.files import blaming, current_version
from outlast_core.data.megatron import Index, check_ids
from outlast_core.data.prepared import PreparedSource, Shard, Version

# How long a store may be down before a read gives up.
PATIENCE_SECONDS = 300.0
_LONGEST_PAUSE_SECONDS = 15.0
# Asking a remote store for a file's ETag costs a request of its own.
RECHECK_SECONDS = 60.0


def _local_path(uri: str) -> str | None:
    # In a large corpus nearly every row opens a shard, and fsspec is slow to ask.
    if "://" not in uri:
        return uri
    return storage.locate(uri)[1] if storage.is_local(uri) else None


def _read_local(path: str, start: int, end: int) -> tuple[bytes, os.stat_result]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, end - start, start), os.fstat(descriptor)
    finally:
        os.close(descriptor)


class _WatchedFile:
    """Reads ranges of a file, holds nothing open, and notices when the file changes."""

    def __init__(self, uri: str, recorded: Version, is_own: bool) -> None:
        self.uri = uri
        self._recorded = recorded
        self._path = _local_path(uri)
        # In an output that was copied, every stamp is new. The supervisor has compared the
        # content, so each worker need not.
        self._stamp = None if is_own else recorded.stamp
        self._checked_at = -math.inf

    def read(self, start: int, end: int) -> bytes:
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.25
        while True:
            try:
                return self._read_once(start, end)
            except FileNotFoundError:
                raise vanished(self.uri) from None
            except storage.StoreUnavailableError:
                if time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _read_once(self, start: int, end: int) -> bytes:
        if self._path:
            try:
                content, stat = _read_local(self._path, start, end)
            except OSError:
                # Only here, since entering it costs as much as a read from the page cache.
                with storage.reaching(self.uri):
                    raise
            if (stat.st_size, str(stat.st_mtime_ns)) != (self._recorded.size, self._stamp):
                self._check()
        else:
            if time.monotonic() - self._checked_at >= RECHECK_SECONDS:
                self._check()
            content = storage.read(self.uri, start, end)
        if len(content) != end - start:
            raise changed(self.uri)
        return content

    def _check(self) -> None:
        found = current_version(self.uri)
        if found.size != self._recorded.size or self._stamp not in (None, found.stamp):
            check_version(self.uri, self._recorded, found)
        self._stamp, self._checked_at = found.stamp, time.monotonic()


class OpenShard:
    def __init__(self, shard: Shard, output: str) -> None:
        self.tokens = shard.tokens
        self.bin, idx = (_WatchedFile(*file, shard.is_own) for file in shard.files(output))
        self.index = Index(idx.uri, shard.idx.size, idx.read)


class TokenStream:
    def __init__(self, source: PreparedSource, output: str, vocab_size: int) -> None:
        self._source = source
        self._output = output
        self._vocab_size = vocab_size
        self._starts = [0, *accumulate(shard.tokens for shard in source.shards)]
        self._opened: dict[int, OpenShard] = {}
        # A source's shards are all in one store.
        self.is_local = storage.is_local(source.shards[0].files(output)[0][0])

    def read(
        self, first: int, tokens: NDArray[np.int64], begins: NDArray[np.bool_] | None = None
    ) -> None:
        """Fills `tokens` from token `first` on, and marks in `begins` where documents begin."""
        with blaming(f"{self._source.field}.uri"):
            for shard, start, stop, place in self._spans(first, first + len(tokens)):
                width = shard.index.dtype.itemsize
                ids = np.frombuffer(shard.bin.read(start * width, stop * width), shard.index.dtype)
                check_ids(ids, self._vocab_size, shard.bin.uri, start)
                tokens[place : place + len(ids)] = ids
                if begins is not None:
                    begins[
                        shard.index.document_starts(start, stop, shard.tokens) - start + place
                    ] = 1

    def _spans(self, first: int, stop: int) -> Iterator[tuple[OpenShard, int, int, int]]:
        """Each shard that has some of these tokens, their range in it, and their place."""
        position = first
        while position < stop:
            number = bisect_right(self._starts, position) - 1
            if number not in self._opened:
                self._opened[number] = OpenShard(self._source.shards[number], self._output)
            base, end = self._starts[number], min(stop, self._starts[number + 1])
            yield self._opened[number], position - base, end - base, position - first
            position = end
