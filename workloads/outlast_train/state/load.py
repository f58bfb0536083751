"""Fills any pieces from a checkpoint of any layout. torch works out what overlaps what."""

import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from outlast_core import storage
from outlast_train.parallel.pieces import Piece
from outlast_train.state.checkpoint import Checkpoint
from outlast_train.state.file_format import parameter_of

_REMOTE_READS = 16
_BYTES_IN_FLIGHT = 2**30


@dataclass(frozen=True)
class Wanted:
    """`tensor` is to hold the part at `offsets` of a whole that has `shape`."""

    tensor: Tensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


def load(checkpoint: Checkpoint, wanted: Mapping[str, Wanted]) -> None:
    """Needs no process group: a rank derives all that it reads from the manifest."""
    wanted = {key: want for key, want in wanted.items() if want.tensor.numel()}
    shapes = {parameter_of(key): want.shape for key, want in wanted.items()}
    saved = {name: list(checkpoint.pieces(name, shape).items()) for name, shape in shapes.items()}
    reader = _Reader(checkpoint, wanted, saved)
    tensors = {key: want.tensor for key, want in wanted.items()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            dcp.load(tensors, storage_reader=reader, planner=_Planner(wanted), no_dist=True)
    except dcp.CheckpointException as failure:
        ((cause, _trace),) = failure.failures.values()
        raise cause from cause.__cause__


def _chunk(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


class _Planner(dcp.DefaultLoadPlanner):
    """Takes each plain tensor for a piece of a larger one."""

    def __init__(self, wanted: Mapping[str, Wanted]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._wanted = wanted

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for key, want in self._wanted.items():
            stored = self.metadata.state_dict_metadata[key]
            assert isinstance(stored, dcp.TensorStorageMetadata)
            chunk = _chunk(want.offsets, want.tensor.shape)
            items += create_read_items_for_chunk_list(key, stored, [chunk])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: Any) -> Tensor:
        return self._wanted[index.fqn].tensor


class _Reader(dcp.StorageReader):
    def __init__(
        self,
        checkpoint: Checkpoint,
        wanted: Mapping[str, Wanted],
        saved: Mapping[str, list[tuple[int, Piece]]],
    ) -> None:
        self._checkpoint, self._wanted, self._saved = checkpoint, wanted, saved

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        chunks = {
            name: [_chunk(piece.offsets, piece.sizes) for _rank, piece in pieces]
            for name, pieces in self._saved.items()
        }
        fp32 = TensorProperties(torch.float32)
        return dcp.Metadata(
            {
                key: dcp.TensorStorageMetadata(
                    fp32, torch.Size(want.shape), chunks[parameter_of(key)]
                )
                for key, want in self._wanted.items()
            }
        )

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        def read(item: dcp.ReadItem) -> None:
            # A checksum covers a whole piece, so all of it is read even if a part is wanted.
            rank, piece = self._source(item)
            values = self._checkpoint.read_piece(rank, item.storage_index.fqn, piece.sizes)
            spans = zip(item.storage_offsets, item.lengths, strict=True)
            part = values[tuple(slice(start, start + length) for start, length in spans)]
            target = planner.resolve_tensor(item)
            if target.is_cpu:
                target.numpy()[...] = part
            else:
                target.copy_(torch.tensor(part))

        pool = ThreadPoolExecutor(self._concurrency(plan), "load")
        try:
            list(pool.map(read, plan.items))
        finally:
            pool.shutdown(cancel_futures=True)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _source(self, item: dcp.ReadItem) -> tuple[int, Piece]:
        assert item.storage_index.index is not None
        return self._saved[parameter_of(item.storage_index.fqn)][item.storage_index.index]

    def _concurrency(self, plan: dcp.LoadPlan) -> int:
        sizes = (torch.Size(self._source(item)[1].sizes).numel() for item in plan.items)
        largest = max(sizes, default=1) * torch.float32.itemsize
        local = storage.is_local(self._checkpoint.folder)
        most = min(torch.get_num_threads(), _REMOTE_READS) if local else _REMOTE_READS
        return max(1, min(most, _BYTES_IN_FLIGHT // largest))

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        """The constructor has done it."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """A reader serves one load."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
