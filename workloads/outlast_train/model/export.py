"""Writes a checkpoint's weights as a folder that `transformers` loads."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from outlast_core import storage
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.weights.config import config_of, trained_positions
from outlast_core.weights.documents import CONFIG_NAME, GENERATION_CONFIG_NAME, INDEX_NAME
from outlast_core.weights.outputs import stop_ids_of
from outlast_train.model.decoder import DTYPES, parameter_shapes
from outlast_train.model.hugging_face import llama_name
from outlast_train.parallel.pieces import Piece
from outlast_train.state.checkpoint import Checkpoint
from outlast_train.state.file_format import bytes_of, encode_header, key_of
from outlast_train.state.load import Wanted, load

SHARD_BYTES = 2 * 2**30
BAND_BYTES = 32 * 2**20

Shapes = dict[str, tuple[int, ...]]


def export_model(
    job: ResolvedJob,
    output: str,
    checkpoint: str,
    part: int = 0,
    parts: int = 1,
    folder: str | None = None,
) -> None:
    """Writes this part's share of `folder`, by default `OUTPUT/model/`.

    The folder is whole once all parts have returned.
    """
    folder, dtype = folder or storage.join(output, "model"), DTYPES[job.training.precision]
    shards = _plan_shards(parameter_shapes(job.model), dtype)
    source = Checkpoint(checkpoint)
    for file_name in list(shards)[part::parts]:
        _write_shard(storage.join(folder, file_name), shards[file_name], dtype, source)
    if part != 0:
        return
    if job.data.tokenizer:
        tokenizer = storage.join(output, "tokenizer")
        for name in {"tokenizer.json", *job.data.tokenizer_digests, *storage.names(tokenizer)}:
            storage.write(storage.join(folder, name), storage.read(storage.join(tokenizer, name)))
    for name, content in _descriptions(job, shards, dtype).items():
        storage.write(storage.join(folder, name), json.dumps(content, indent=2).encode() + b"\n")


def _plan_shards(shapes: Shapes, dtype: torch.dtype) -> dict[str, Shapes]:
    shards: list[Shapes] = []
    room = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * dtype.itemsize
        if size > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = shape
        room -= size
    return {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def _write_shard(uri: str, shapes: Shapes, dtype: torch.dtype, source: Checkpoint) -> None:
    renamed = {llama_name(name): shape for name, shape in shapes.items()}
    with storage.writing(uri) as file:
        file.write(encode_header(renamed, dtype, {"format": "pt"}))
        for name, shape in shapes.items():
            for band in _bands(source, name, shape):
                file.write(bytes_of(band.to(dtype)))


def _bands(source: Checkpoint, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """A weight's rows in order. Small saved pieces are read many at once, large ones in parts."""
    key = key_of("weight", name)
    rows = max(1, BAND_BYTES // (math.prod(shape[1:]) * torch.float32.itemsize))
    side_by_side: dict[int, dict[int, Piece]] = defaultdict(dict)
    for rank, piece in source.pieces(name, shape).items():
        side_by_side[piece.offsets[0] + piece.sizes[0]][rank] = piece
    start = 0
    for end, pieces in sorted(side_by_side.items()):
        first = next(iter(pieces.values())).offsets[0]
        if first == start and end - start > rows:
            located = [source.locate(rank, key, piece.sizes) for rank, piece in pieces.items()]
            for columns in zip(*(source.stream(each, rows) for each in located), strict=True):
                yield torch.cat(columns, -1)
            start = end
        elif end - start >= rows or end == shape[0]:
            band = torch.empty(end - start, *shape[1:])
            load(source, {key: Wanted(band, (start, 0)[: len(shape)], shape)})
            yield band
            start = end


def _descriptions(
    job: ResolvedJob, shards: dict[str, Shapes], dtype: torch.dtype
) -> dict[str, dict[str, Any]]:
    tokenizer, stops = job.data.tokenizer, stop_ids_of(job)
    end = stops[0] if stops else None
    # Even as nulls: `transformers` would take missing ids for Llama's own.
    ids = {
        "bos_token_id": tokenizer.begin_id if tokenizer else None,
        "eos_token_id": stops if len(stops) > 1 else end,
    }
    config = config_of(job.model, trained_positions(job.model, job.data))
    sampling = job.weights.generation if job.weights else {}
    dtype_name = str(dtype).removeprefix("torch.")
    return {
        INDEX_NAME: {
            "metadata": {"total_size": job.model.parameters * dtype.itemsize},
            "weight_map": {llama_name(n): file for file, shard in shards.items() for n in shard},
        },
        GENERATION_CONFIG_NAME: sampling | ids | {"pad_token_id": end},
        CONFIG_NAME: config | ids | {"dtype": dtype_name, "torch_dtype": dtype_name},
    }
