"""A stored checkpoint. Nothing leaves here that has not been checked against the manifest."""

import json
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from outlast_core import storage
from outlast_core.output.manifest import CheckpointDamagedError, Manifest, rank_file_name
from outlast_train.parallel.pieces import Piece, saved_pieces
from outlast_train.state.file_format import LENGTH_BYTES, MANIFEST_NAME, checksum, identity

_LARGEST_HEADER = 100 * 2**20


@dataclass(frozen=True)
class _Header:
    size: int
    entries: dict[str, Any]


class Checkpoint:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        try:
            self.manifest = Manifest.model_validate_json(self._read(MANIFEST_NAME))
        except ValidationError as error:
            raise self._damaged(MANIFEST_NAME, "is not a valid manifest") from error
        layout = self.manifest.layout
        if min(layout.dp, layout.tp) < 1 or len(self.manifest.files) != layout.world_size:
            raise self._damaged(MANIFEST_NAME, "does not list one file for each rank")
        self._headers: dict[int, _Header] = {}
        self._locks = [Lock() for _ in self.manifest.files]

    def pieces(self, parameter: str, shape: tuple[int, ...]) -> dict[int, Piece]:
        """By rank, the saved pieces of a parameter that the model says has `shape`."""
        info, layout = self.manifest.tensors.get(parameter), self.manifest.layout
        if (
            info is None
            or info.shape != shape
            or info.stage not in range(layout.pp)
            or info.tp_dim not in (None, *range(len(shape)))
        ):
            raise self._damaged(MANIFEST_NAME, f"does not describe {parameter} of shape {shape}")
        return saved_pieces(info, layout)

    def read_piece(self, rank: int, key: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        name = rank_file_name(rank)
        with self._locks[rank]:
            if rank not in self._headers:
                self._headers[rank] = self._read_header(rank)
        header = self._headers[rank]
        entry = header.entries.get(key)
        if entry is None or tuple(entry["shape"]) != shape:
            raise self._damaged(name, f"lacks the piece of {key} that {MANIFEST_NAME} gives it")
        start, end = (header.size + offset for offset in entry["data_offsets"])
        content = self._read(name, start, end)
        if checksum(content) != header.entries["__metadata__"].get(key):
            raise self._damaged(name, f"is altered: {key} does not match its checksum")
        return np.frombuffer(content, np.float32).reshape(shape)

    def _read_header(self, rank: int) -> _Header:
        manifest, name = self.manifest, rank_file_name(rank)
        size = LENGTH_BYTES + int.from_bytes(self._read(name, 0, LENGTH_BYTES), "little")
        plausible = size <= min(manifest.files[rank].size, _LARGEST_HEADER)
        content = self._read(name, 0, size) if plausible else b""
        if not plausible or checksum(content) != manifest.files[rank].checksum:
            raise self._damaged(name, f"has a header that does not match {MANIFEST_NAME}")
        entries = json.loads(content[LENGTH_BYTES:])
        expected = identity(manifest.step, manifest.total_tokens, manifest.layout, rank)
        if not expected.items() <= entries["__metadata__"].items():
            raise self._damaged(name, f"is of another step or layout than {MANIFEST_NAME}")
        return _Header(size, entries)

    def _read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        uri = storage.join(self.folder, name)
        try:
            content = storage.read(uri, start, end)
        except FileNotFoundError as error:
            raise self._damaged(name, "is missing") from error
        except storage.StoreUnavailableError as error:
            # S3 answers a range past a file's end with an error, not with fewer bytes.
            if end is not None and _size(uri) < end:
                raise self._damaged(name, "is cut short") from error
            raise
        if end is not None and len(content) != end - start:
            raise self._damaged(name, "is cut short")
        return content

    def _damaged(self, name: str, problem: str) -> CheckpointDamagedError:
        return CheckpointDamagedError(f"{storage.join(self.folder, name)} {problem}")


def _size(uri: str) -> int:
    files, path = storage.locate(uri)
    with suppress(FileNotFoundError), storage.reaching(uri):
        return int(files.size(path))
    return 0
