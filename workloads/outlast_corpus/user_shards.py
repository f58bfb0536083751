"""Checks the token shards that a user brings."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data import files
from outlast_core.data.megatron import Index, check_ids
from outlast_core.data.prepared import Shard, Version

# Of a job's shards, so many bytes are read whole before training. The rest are sampled.
SCAN_BYTES = 8 * 2**30
_SAMPLES = 4
_SAMPLE_TOKENS = 2**14


class ShardChecker:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._budget = SCAN_BYTES

    def check(self, prefixes: list[str]) -> list[Shard]:
        """The shards that hold any tokens."""
        with ThreadPoolExecutor(files.CONCURRENT_READS) as pool:
            pairs = list(pool.map(_pair, prefixes))
            wholes = [self._afford(bin.size + idx.size) for bin, idx in pairs]
            shards = pool.map(self._check_one, prefixes, pairs, wholes)
            return [shard for shard in shards if shard.tokens]

    def _afford(self, size: int) -> bool:
        if size > self._budget:
            return False
        self._budget -= size
        return True

    def _check_one(self, prefix: str, pair: tuple[Version, Version], whole: bool) -> Shard:
        (bin, idx), bin_uri, idx_uri = pair, f"{prefix}.bin", f"{prefix}.idx"
        index = Index(idx_uri, idx.size, partial(storage.read, idx_uri))
        if (expected := index.bin_size()) != bin.size or bin.size % index.dtype.itemsize:
            raise InputError(
                f"{bin_uri} has {bin.size:,} bytes, and its .idx describes {expected:,}; "
                "copy both again"
            )
        tokens = bin.size // index.dtype.itemsize
        if whole:
            index.check_entries()
            bin = files.with_digest(bin, self._scan(bin_uri, index.dtype))
            idx = files.with_digest(idx, files.content_digest(idx_uri))
        elif tokens:
            self._sample(bin_uri, index.dtype, tokens)
        return Shard(prefix=prefix, tokens=tokens, bin=bin, idx=idx)

    def _scan(self, uri: str, dtype: np.dtype[Any]) -> str:
        digest, first = files.new_hash(), 0
        for block in files.blocks(uri):
            ids = np.frombuffer(block, dtype)
            check_ids(ids, self._vocab_size, uri, first)
            digest.update(block)
            first += len(ids)
        return digest.hexdigest()

    def _sample(self, uri: str, dtype: np.dtype[Any], tokens: int) -> None:
        count = min(tokens, _SAMPLE_TOKENS)
        for first in sorted({(tokens - count) * i // (_SAMPLES - 1) for i in range(_SAMPLES)}):
            content = storage.read(uri, first * dtype.itemsize, (first + count) * dtype.itemsize)
            check_ids(np.frombuffer(content, dtype), self._vocab_size, uri, first)


def _pair(prefix: str) -> tuple[Version, Version]:
    def version(uri: str) -> Version:
        try:
            return files.current_version(uri)
        except FileNotFoundError:
            raise InputError(
                f"{uri} does not exist; a Megatron token shard is a .bin and an .idx of one name"
            ) from None

    return version(f"{prefix}.bin"), version(f"{prefix}.idx")
