"""Fills any pieces from a checkpoint of any layout. torch works out what overlaps what."""

import math
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from outlast_core.attempt import Vitals
from outlast_train.parallel.pieces import Piece
from outlast_train.state.checkpoint import Checkpoint, Stored
from outlast_train.state.file_format import bytes_of, parameter_of

_RUN_BYTES = 16 * 2**20
_BYTES_IN_FLIGHT = 2**30


@dataclass(frozen=True)
class Wanted:
    """`tensor` is to hold the part at `offsets` of a whole that has `shape`."""

    tensor: Tensor
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


def load(
    checkpoint: Checkpoint, wanted: Mapping[str, Wanted], vitals: Vitals | None = None
) -> None:
    """Needs no process group: a rank derives all that it reads from the manifest."""
    wanted = {key: want for key, want in wanted.items() if want.tensor.numel()}
    shapes = {parameter_of(key): want.shape for key, want in wanted.items()}
    saved = {name: list(checkpoint.pieces(name, shape).items()) for name, shape in shapes.items()}
    reader = _Reader(checkpoint, wanted, saved, vitals or Vitals())
    tensors = {key: want.tensor for key, want in wanted.items()}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*single process")
            dcp.load(tensors, storage_reader=reader, planner=_Planner(wanted), no_dist=True)
    except dcp.CheckpointException as failure:
        ((cause, _trace),) = failure.failures.values()
        raise cause from cause.__cause__
    finally:
        checkpoint.disconnect()


def _runs(pieces: Iterable[Stored]) -> list[list[Stored]]:
    """Pieces that lie end to end in a file share a request."""
    runs: list[list[Stored]] = []
    for piece in sorted(pieces):
        follows = runs and (runs[-1][-1].rank, runs[-1][-1].end) == (piece.rank, piece.start)
        if follows and piece.end - runs[-1][0].start <= _RUN_BYTES:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    # From all files at once, so that no holder serves every rank while the others idle.
    return sorted(runs, key=lambda run: run[0].start)


def _takes_bytes(target: Tensor) -> bool:
    return target.is_cpu and target.is_contiguous() and target.dtype == torch.float32


def _slices(offsets: Iterable[int], sizes: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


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
        vitals: Vitals,
    ) -> None:
        self._checkpoint, self._wanted, self._saved = checkpoint, wanted, saved
        self._vitals = vitals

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
        checkpoint = self._checkpoint
        sources = [(self._source(item), item) for item in plan.items]
        largest = max((math.prod(piece.sizes) for (_, piece), _ in sources), default=0)
        room = _BYTES_IN_FLIGHT // max(largest * torch.float32.itemsize, _RUN_BYTES)
        pool = ThreadPoolExecutor(max(1, min(room, checkpoint.useful_streams())), "load")
        try:
            list(pool.map(checkpoint.header, {rank for (rank, _), _ in sources}))
            items = {
                checkpoint.locate(rank, item.storage_index.fqn, piece.sizes): item
                for (rank, piece), item in sources
            }
            list(pool.map(lambda run: self._read_run(run, items), _runs(items)))
        finally:
            pool.shutdown(cancel_futures=True)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _read_run(self, run: list[Stored], items: Mapping[Stored, dcp.ReadItem]) -> None:
        buffers, moves = {}, []
        for stored in run:
            item, whole = items[stored], self._wanted[stored.key].tensor
            target = whole[_slices(item.dest_offsets, item.lengths)]
            if _takes_bytes(target) and target.shape == stored.shape:
                buffers[stored] = bytes_of(target)
            else:
                # A checksum covers a whole piece, so all of it is read even if a part is wanted.
                spare = torch.empty(stored.shape, pin_memory=target.is_cuda)
                buffers[stored] = bytes_of(spare)
                moves.append((target, spare[_slices(item.storage_offsets, item.lengths)]))
        self._checkpoint.read_run(buffers)
        for target, part in moves:
            if target.is_cpu and target.dtype == part.dtype:
                # torch would start a team of threads for each of ours.
                target.numpy()[...] = part.numpy()
            else:
                target.copy_(part)
        self._vitals.ticks += len(run)

    def _source(self, item: dcp.ReadItem) -> tuple[int, Piece]:
        assert item.storage_index.index is not None
        return self._saved[parameter_of(item.storage_index.fqn)][item.storage_index.index]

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
