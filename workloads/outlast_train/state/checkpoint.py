"""A checkpoint, or a snapshot that nodes hold. Every read is checked against the manifest."""

import json
import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outlast_core import storage
from outlast_core.attempt import InMemory
from outlast_core.data.files import new_hash
from outlast_core.output.manifest import (
    MANIFEST_NAME,
    CheckpointDamagedError,
    TensorInfo,
    rank_file_name,
    read_manifest,
)
from outlast_core.peers import Peers, is_peer
from outlast_train.parallel.pieces import Piece, saved_pieces
from outlast_train.state.file_format import (
    LENGTH_BYTES,
    bytes_of,
    checksum,
    identity,
)
from outlast_train.state.ranges import is_path, read_into

_USUAL_HEADER = 2**16
_LARGEST_HEADER = 100 * 2**20
_STORE_STREAMS = 16
_PEER_STREAMS = 4
_VERIFIED_AT_ONCE = 2**23


@dataclass(frozen=True)
class _Header:
    size: int
    entries: dict[str, Any]


class Stored(NamedTuple):
    """Where a saved piece lies in a rank's file."""

    rank: int
    start: int
    end: int
    key: str
    shape: tuple[int, ...]


class Checkpoint:
    def __init__(self, source: str | InMemory) -> None:
        """`source` is a checkpoint's folder, or a snapshot."""
        if isinstance(source, InMemory):
            self._name = f"the manifest of the snapshot of step {source.manifest.step}"
            self.manifest, self._files = source.manifest, source.files
            self.needs_store = not all(is_peer(uri) or is_path(uri) for uri in self._files)
        else:
            self._name = storage.join(source, MANIFEST_NAME)
            self.manifest = read_manifest(source)
            ranks = range(len(self.manifest.files))
            self._files = [storage.join(source, rank_file_name(rank)) for rank in ranks]
            self.needs_store = True
        layout, counts = self.manifest.layout, {len(self.manifest.files), len(self._files)}
        if min(layout.dp, layout.tp) < 1 or counts != {layout.world_size}:
            raise CheckpointDamagedError(f"{self._name} does not list one file for each rank")
        self._peers = Peers(source.token if isinstance(source, InMemory) else "")
        self._headers: dict[int, _Header] = {}

    def useful_streams(self) -> int:
        """How many reads at once are faster than fewer."""
        if all(map(is_path, self._files)):
            return min(torch.get_num_threads(), _STORE_STREAMS)
        return _STORE_STREAMS if self.needs_store else _PEER_STREAMS

    def disconnect(self) -> None:
        """A later read connects again."""
        self._peers.close()

    def pieces(self, parameter: str, shape: tuple[int, ...]) -> dict[int, Piece]:
        """By rank, the saved pieces of a parameter that the model says has `shape`."""
        return saved_pieces(self.describe(parameter, shape), self.manifest.layout)

    def describe(self, parameter: str, shape: tuple[int, ...]) -> TensorInfo:
        info, layout = self.manifest.tensors.get(parameter), self.manifest.layout
        if (
            info is None
            or info.shape != shape
            or info.stage not in range(layout.pp)
            or info.tp_dim not in (None, *range(len(shape)))
        ):
            problem = f"does not describe {parameter} of shape {shape}"
            raise CheckpointDamagedError(f"{self._name} {problem}")
        return info

    def locate(self, rank: int, key: str, shape: tuple[int, ...]) -> Stored:
        header = self.header(rank)
        entry = header.entries.get(key)
        if entry is None or tuple(entry["shape"]) != shape:
            raise self._damaged(rank, f"lacks the piece of {key} that {MANIFEST_NAME} gives it")
        start, end = entry["data_offsets"]
        return Stored(rank, header.size + start, header.size + end, key, shape)

    def read_run(self, targets: Mapping[Stored, memoryview]) -> None:
        """Reads pieces that lie end to end in one file, each into its memory."""
        first = next(iter(targets))
        self._read(first.rank, first.start, list(targets.values()))
        for stored, content in targets.items():
            self._verify(stored, checksum(content))

    def stream(self, stored: Stored, rows: int) -> Iterator[Tensor]:
        """A piece, `rows` at a time. It is checked only once the last of them has been taken."""
        hasher, start = new_hash(), stored.start
        for first in range(0, stored.shape[0], rows):
            band = torch.empty(min(rows, stored.shape[0] - first), *stored.shape[1:])
            self._read(stored.rank, start, [bytes_of(band)])
            hasher.update(bytes_of(band))
            start += band.nbytes
            yield band
        self._verify(stored, hasher.hexdigest())

    def verify_file(self, rank: int) -> None:
        """Reads the whole of a rank's file."""
        for key, entry in self.header(rank).entries.items():
            if key != "__metadata__":
                shape = tuple(entry["shape"])
                rows = _VERIFIED_AT_ONCE // max(math.prod(shape[1:]), 1) + 1
                deque(self.stream(self.locate(rank, key, shape), rows), maxlen=0)

    def _verify(self, stored: Stored, found: str) -> None:
        if found != self.header(stored.rank).entries["__metadata__"].get(stored.key):
            problem = f"is altered: {stored.key} does not match its checksum"
            raise self._damaged(stored.rank, problem)

    def header(self, rank: int) -> _Header:
        if rank not in self._headers:
            self._headers[rank] = self._read_header(rank)
        return self._headers[rank]

    def _read_header(self, rank: int) -> _Header:
        manifest, file = self.manifest, self.manifest.files[rank]
        content = self._read_start(rank, max(LENGTH_BYTES, min(file.size, _USUAL_HEADER)))
        size = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
        if len(content) < size <= min(file.size, _LARGEST_HEADER):
            content = self._read_start(rank, size)
        if len(content) < size or checksum(content[:size]) != file.checksum:
            raise self._damaged(rank, f"has a header that does not match {MANIFEST_NAME}")
        entries = json.loads(bytes(content[LENGTH_BYTES:size]))
        expected = identity(manifest.step, manifest.total_tokens, manifest.layout, rank)
        if not expected.items() <= entries["__metadata__"].items():
            raise self._damaged(rank, f"is of another step or layout than {MANIFEST_NAME}")
        return _Header(size, entries)

    def _read_start(self, rank: int, size: int) -> memoryview:
        content = memoryview(bytearray(size))
        self._read(rank, 0, [content])
        return content

    def _read(self, rank: int, start: int, targets: list[memoryview]) -> None:
        try:
            whole = read_into(self._files[rank], start, targets, self._peers)
        except FileNotFoundError as error:
            raise self._damaged(rank, "is missing") from error
        if not whole:
            raise self._damaged(rank, "is cut short")

    def _damaged(self, rank: int, problem: str) -> CheckpointDamagedError:
        return CheckpointDamagedError(f"{self._files[rank]} {problem}")
