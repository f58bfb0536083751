"""Writes a checkpoint's weights as a folder that `transformers` loads."""

import json
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from outlast_core import storage
from outlast_core.planning.resolved import ResolvedJob
from outlast_train.model import hugging_face
from outlast_train.model.decoder import DTYPES, Decoder
from outlast_train.model.hugging_face import llama_name
from outlast_train.state.checkpoint import Checkpoint
from outlast_train.state.file_format import bytes_of, encode_header, key_of
from outlast_train.state.load import Wanted, load

SHARD_BYTES = 2 * 2**30
BAND_BYTES = 64 * 2**20

Shapes = dict[str, tuple[int, ...]]


def export_model(
    job: ResolvedJob, output: str, checkpoint: str, part: int = 0, parts: int = 1
) -> None:
    """Writes this part's share of `OUTPUT/model/`, which is whole once all parts have returned."""
    folder, dtype = storage.join(output, "model"), DTYPES[job.training.precision]
    with torch.device("meta"):
        decoder = Decoder(job.model, dtype)
    shapes = {name: tuple(weight.shape) for name, weight in decoder.named_parameters()}
    shards = _plan_shards(shapes, dtype)
    source = Checkpoint(checkpoint)
    for file_name in list(shards)[part::parts]:
        _write_shard(storage.join(folder, file_name), shards[file_name], dtype, source)
    if part != 0:
        return
    if job.data.tokenizer:
        tokenizer = storage.join(output, "tokenizer")
        for name in {"tokenizer.json", *storage.names(tokenizer)}:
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
    """A weight's rows in order, cut only where saved pieces end, so that each is read once."""
    ends = {piece.offsets[0] + piece.sizes[0] for piece in source.pieces(name, shape).values()}
    row_bytes = math.prod(shape[1:]) * torch.float32.itemsize
    start = 0
    for end in sorted(ends):
        if (end - start) * row_bytes >= BAND_BYTES or end == shape[0]:
            band = torch.empty(end - start, *shape[1:])
            load(source, {key_of("weight", name): Wanted(band, (start, 0)[: len(shape)], shape)})
            yield band
            start = end


def _descriptions(
    job: ResolvedJob, shards: dict[str, Shapes], dtype: torch.dtype
) -> dict[str, dict[str, Any]]:
    tokenizer = job.data.tokenizer
    # Even as nulls: `transformers` would take missing ids for Llama's own.
    ids = {
        "bos_token_id": tokenizer.begin_id if tokenizer else None,
        "eos_token_id": tokenizer.end_id if tokenizer else None,
    }
    config = hugging_face.llama_config(job.model, job.data.sequence_length)
    dtype_name = str(dtype).removeprefix("torch.")
    return {
        hugging_face.INDEX_NAME: {
            "metadata": {"total_size": job.model.parameters * dtype.itemsize},
            "weight_map": {llama_name(n): file for file, shard in shards.items() for n in shard},
        },
        hugging_face.GENERATION_CONFIG_NAME: ids | {"pad_token_id": ids["eos_token_id"]},
        hugging_face.CONFIG_NAME: config | ids | {"dtype": dtype_name, "torch_dtype": dtype_name},
    }
