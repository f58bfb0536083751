"""What describes a checkpoint: one safetensors file for each rank, and this manifest."""

from typing import Literal

from pydantic import ValidationError

from outlast_api.errors import OutlastError
from outlast_api.schema import Record
from outlast_core import storage
from outlast_core.planning.layout import Layout

MANIFEST_NAME = "manifest.json"


class CheckpointDamagedError(OutlastError):
    """A checkpoint's file is missing, short or altered, so an earlier checkpoint must serve."""


class TensorInfo(Record):
    """A parameter. With the layout, this is enough to derive every rank's piece of it."""

    shape: tuple[int, ...]
    stage: int
    tp_dim: int | None
    """The dimension that tensor parallelism splits, if any."""


class RankFile(Record):
    size: int
    checksum: str
    """Of the file's header, which in turn holds a checksum of each tensor in the file."""


class Manifest(Record):
    format_version: Literal[1] = 1
    step: int
    total_tokens: int
    layout: Layout
    tensors: dict[str, TensorInfo]
    files: list[RankFile]
    """In the order of the ranks."""


def rank_file_name(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def read_manifest(checkpoint: str) -> Manifest:
    uri = storage.join(checkpoint, MANIFEST_NAME)
    try:
        return Manifest.model_validate_json(storage.read(uri))
    except FileNotFoundError as error:
        raise CheckpointDamagedError(f"{uri} is missing") from error
    except ValidationError as error:
        raise CheckpointDamagedError(f"{uri} is not a valid manifest") from error
