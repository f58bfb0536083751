"""Fills any pieces from a checkpoint of any layout."""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from outlast_core.attempt import Vitals
from outlast_train.state.checkpoint import Checkpoint, Stored
from outlast_train.state.file_format import bytes_of
from outlast_train.state.plans import Overlap, plan_load
from outlast_train.state.plans import Wanted as Wanted

_RUN_BYTES = 16 * 2**20
_BYTES_IN_FLIGHT = 2**30

Request = dict[Stored, Overlap]
"""Pieces that lie end to end in a file."""


def load(
    checkpoint: Checkpoint, wanted: Mapping[str, Wanted], vitals: Vitals | None = None
) -> None:
    """Needs no process group: a rank derives all that it reads from the manifest."""

    def serve(request: Request) -> None:
        _read(checkpoint, request, wanted)
        if vitals:
            vitals.ticks += len(request)

    try:
        requests = plan_requests(checkpoint, wanted)
        largest = max((math.prod(s.shape) for request in requests for s in request), default=0)
        room = _BYTES_IN_FLIGHT // max(largest * torch.float32.itemsize, _RUN_BYTES)
        _each(serve, requests, min(room, checkpoint.useful_streams()))
    finally:
        checkpoint.disconnect()


def plan_requests(checkpoint: Checkpoint, wanted: Mapping[str, Wanted]) -> list[Request]:
    """Reads the headers of the files concerned, and no tensor."""
    plan = [(key, each) for key, found in plan_load(checkpoint, wanted).items() for each in found]
    _each(checkpoint.header, {each.rank for _, each in plan}, checkpoint.useful_streams())
    located = {checkpoint.locate(each.rank, key, each.saved_shape): each for key, each in plan}
    return [{stored: located[stored] for stored in run} for run in _runs(located)]


def _each[T](work: Callable[[T], object], items: Iterable[T], streams: int) -> None:
    pool = ThreadPoolExecutor(max(1, streams), "load")
    try:
        list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _runs(pieces: Iterable[Stored]) -> list[list[Stored]]:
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


def _read(checkpoint: Checkpoint, request: Request, wanted: Mapping[str, Wanted]) -> None:
    buffers, moves = {}, []
    for stored, overlap in request.items():
        target = wanted[stored.key].tensor[overlap.in_wanted]
        if _takes_bytes(target) and target.shape == stored.shape:
            buffers[stored] = bytes_of(target)
        else:
            # A checksum covers a whole piece, so all of it is read even if a part is wanted.
            spare = torch.empty(stored.shape, pin_memory=target.is_cuda)
            buffers[stored] = bytes_of(spare)
            moves.append((target, spare[overlap.in_saved]))
    checkpoint.read_run(buffers)
    for target, part in moves:
        if target.is_cpu and target.dtype == part.dtype:
            # torch would start a team of threads for each of ours.
            target.numpy()[...] = part.numpy()
        else:
            target.copy_(part)
