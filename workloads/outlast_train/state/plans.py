"""What a rank is to save, and what it is to read. Neither plan touches a tensor's memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from outlast_core.output.manifest import TensorInfo
from outlast_core.planning.layout import Layout
from outlast_train.parallel.pieces import Piece, Place, is_original, saved_pieces
from outlast_train.state.checkpoint import Checkpoint
from outlast_train.state.file_format import checksum, encode_header, identity, parameter_of


class SavePlan:
    """A rank's file: a header, and then the tensors of `state`, in its order."""

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        state: Mapping[str, Tensor],
        layout: Layout,
        place: Place,
    ) -> None:
        self.rank, self._layout = place.rank(layout), layout
        self.state = {
            key: tensor
            for key, tensor in state.items()
            if tensor.numel() and is_original(tensors[parameter_of(key)], place)
        }
        self.described = dict(tensors) if place.replica == place.peer == 0 else {}
        self._shapes = {key: tuple(tensor.shape) for key, tensor in self.state.items()}
        self.header_size = len(self.header(0, 0, dict.fromkeys(self.state, checksum(b""))))
        self.size = self.header_size + sum(tensor.nbytes for tensor in self.state.values())

    def header(self, step: int, total_tokens: int, checksums: dict[str, str]) -> bytes:
        metadata = identity(step, total_tokens, self._layout, self.rank) | checksums
        return encode_header(self._shapes, torch.float32, metadata)


@dataclass(frozen=True)
class Wanted:
    """`tensor` is to hold the part at `offsets` of a whole that has `shape`."""

    tensor: Tensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


class Overlap(NamedTuple):
    """What a saved piece and a wanted one have in common, and where that lies in each."""

    rank: int
    saved_shape: tuple[int, ...]
    in_saved: tuple[slice, ...]
    in_wanted: tuple[slice, ...]


def plan_load(checkpoint: Checkpoint, wanted: Mapping[str, Wanted]) -> dict[str, list[Overlap]]:
    """From the manifest alone."""
    # A stage has some ten kinds of tensor, however many layers it holds.
    overlaps, layout = cache(_overlaps), checkpoint.manifest.layout
    return {
        key: overlaps(
            checkpoint.describe(parameter_of(key), want.shape),
            layout,
            Piece(tuple(want.offsets), tuple(want.tensor.shape)),
        )
        for key, want in wanted.items()
        if want.tensor.numel()
    }


def _overlaps(info: TensorInfo, layout: Layout, wanted: Piece) -> list[Overlap]:
    """torch works out what overlaps what."""
    saved = list(saved_pieces(info, layout).items())
    chunks = [_chunk(piece) for _rank, piece in saved]
    whole = TensorStorageMetadata(TensorProperties(torch.float32), torch.Size(info.shape), chunks)
    overlaps = []
    for item in create_read_items_for_chunk_list("", whole, [_chunk(wanted)]):
        assert item.storage_index.index is not None
        rank, piece = saved[item.storage_index.index]
        places = (_slices(at, item.lengths) for at in (item.storage_offsets, item.dest_offsets))
        overlaps.append(Overlap(rank, piece.sizes, *places))
    return overlaps


def _chunk(piece: Piece) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes))


def _slices(offsets: torch.Size, sizes: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
