"""Safetensors headers, and the names and checksums in a rank's file."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from outlast_core.planning.layout import Layout

KINDS = ("weight", "first_moment", "second_moment")
LENGTH_BYTES = 8
"""A file starts with the length of its header."""

_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}
_ALIGNMENT = 64


def key_of(kind: str, parameter: str) -> str:
    return f"{kind}/{parameter}"


def parameter_of(key: str) -> str:
    return key.partition("/")[2]


def checksum(content: bytes | memoryview) -> str:
    hasher = xxhash.xxh3_64()
    # Unlike the one-shot function, this lets other threads run.
    hasher.update(content)
    return hasher.hexdigest()


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def identity(step: int, total_tokens: int, layout: Layout, rank: int) -> dict[str, str]:
    """Ties a file to its manifest. Of one length at any step, so that tensors never move."""
    return {
        "step": f"{step:020d}",
        "total_tokens": f"{total_tokens:020d}",
        "place": f"rank {rank} of DP {layout.dp}, TP {layout.tp}, PP {layout.pp}",
    }


def encode_header(
    shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype, metadata: Mapping[str, str]
) -> bytes:
    """All that precedes the tensors, which must follow in the order of `shapes`."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
