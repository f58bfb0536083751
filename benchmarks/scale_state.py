"""Every rank's plan of a save and of a load, on tensors that have shapes and no memory."""

import math
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from outlast_api.architecture import Architecture
from outlast_core.attempt import SnapshotPiece
from outlast_core.output.manifest import (
    MANIFEST_NAME,
    Manifest,
    RankFile,
    TensorInfo,
    rank_file_name,
)
from outlast_core.output.writer import manifest_of
from outlast_core.planning.layout import Layout
from outlast_train.model.decoder import EMBEDDING, Decoder
from outlast_train.parallel.pieces import Place, piece_of
from outlast_train.parallel.tensor import split_dim
from outlast_train.state.checkpoint import Checkpoint
from outlast_train.state.file_format import KINDS, checksum, key_of
from outlast_train.state.load import plan_requests
from outlast_train.state.plans import SavePlan, Wanted

Tensors = dict[str, TensorInfo]


class LoadCost(NamedTuple):
    seconds: float
    files: int
    bytes_read: int
    bytes_wanted: int


@cache
def parameters_of(model: Architecture) -> dict[str, Tensor]:
    with torch.device("meta"):
        return dict(Decoder(model, torch.bfloat16).named_parameters())


def tensors_by_stage(model: Architecture, layout: Layout) -> list[Tensors]:
    stages = range(layout.pp)
    stage_of = {layer: s for s in stages for chunk in layout.chunks_of(s) for layer in chunk}
    tensors: list[Tensors] = [{} for _ in stages]
    for name, weight in parameters_of(model).items():
        if name.startswith("layers."):
            stage = stage_of[int(name.split(".")[1])]
        else:
            stage = 0 if name == EMBEDDING else layout.pp - 1
        tp_dim = split_dim(name, weight)
        tensors[stage][name] = TensorInfo(shape=weight.shape, stage=stage, tp_dim=tp_dim)
    return tensors


def state_of(tensors: Tensors, layout: Layout, place: Place) -> dict[str, Wanted]:
    """A rank's weights and moments."""

    @cache
    def held(info: TensorInfo) -> Wanted:
        piece = piece_of(info, layout, place)
        return Wanted(torch.empty(piece.sizes, device="meta"), piece.offsets, info.shape)

    parts = {name: held(info) for name, info in tensors.items()}
    return {key_of(kind, name): part for kind in KINDS for name, part in parts.items()}


def plan_saves(model: Architecture, layout: Layout, folder: Path) -> tuple[Manifest, float]:
    """Leaves a checkpoint whose files have real headers, and holes in place of their tensors.

    Also returns the slowest rank's CPU seconds.
    """
    by_stage, pieces, seconds = tensors_by_stage(model, layout), [], []
    for rank in range(layout.world_size):
        place, path = Place.of(rank, layout), folder / rank_file_name(rank)
        tensors = by_stage[place.stage]
        state = {key: part.tensor for key, part in state_of(tensors, layout, place).items()}
        began = time.process_time()
        plan = SavePlan(tensors, state, layout, place)
        header = plan.header(1, 0, dict.fromkeys(plan.state, checksum(b"")))
        seconds.append(time.process_time() - began)
        with path.open("wb") as file:
            file.write(header)
            file.truncate(plan.size)
        pieces.append(
            SnapshotPiece(
                step=1,
                total_tokens=0,
                rank=rank,
                path=path,
                file=RankFile(size=plan.size, checksum=checksum(header)),
                tensors=plan.described,
                last=False,
            )
        )
    manifest = manifest_of(pieces, layout)
    (folder / MANIFEST_NAME).write_text(manifest.model_dump_json())
    return manifest, max(seconds)


def plan_loads(model: Architecture, layout: Layout, folder: Path, every: int) -> list[LoadCost]:
    """From reading the manifest to knowing each range of bytes."""
    by_stage, costs = tensors_by_stage(model, layout), []
    for rank in range(0, layout.world_size, every):
        place = Place.of(rank, layout)
        wanted = state_of(by_stage[place.stage], layout, place)
        began = time.process_time()
        requests = plan_requests(Checkpoint(str(folder)), wanted)
        seconds = time.process_time() - began
        read = [stored for request in requests for stored in request]
        costs.append(
            LoadCost(
                seconds,
                len({stored.rank for stored in read}),
                sum(stored.end - stored.start for stored in read),
                sum(part.tensor.nbytes for part in wanted.values()),
            )
        )
    return costs


def even_layout(model: Architecture, dp: int, tp: int, pp: int) -> Layout:
    layers = tuple(math.ceil((model.layers - stage) / pp) for stage in range(pp))
    return Layout(dp=dp, tp=tp, stage_layers=layers, micro_batch_size=1)
