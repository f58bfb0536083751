"""Where each tensor lies in a published file: safetensors, or PyTorch's own format."""

import json
import math
import zipfile
from dataclasses import dataclass
from pickle import UnpicklingError
from typing import IO, Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.weights.documents import MAX_JSON_BYTES
from outlast_train.state.file_format import LENGTH_BYTES

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ZIP_START = b"PK\x03\x04"
_LFS_START = b"version "
# A zip file is read in many small, scattered parts.
_ZIP_BLOCK_BYTES = 2**16


@dataclass(frozen=True)
class Located:
    uri: str
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def locate_tensors(uri: str, size: int) -> dict[str, Located]:
    """Reads none of their values. `size` is the file's."""
    if size <= LENGTH_BYTES:
        raise cut_short(uri)
    start = storage.read(uri, 0, LENGTH_BYTES)
    if start == _LFS_START:
        raise InputError(f"{uri} is only a Git LFS pointer; run `git lfs pull`")
    if uri.endswith(".safetensors"):
        return _in_safetensors(uri, LENGTH_BYTES + int.from_bytes(start, "little"), size)
    if not start.startswith(_ZIP_START):
        raise InputError(f"{uri} was not saved by PyTorch 1.6 or later; save it as safetensors")
    return _in_torch_file(uri)


def cut_short(uri: str) -> InputError:
    return InputError(f"{uri} is cut short or damaged; copy it again")


def _not_floats(uri: str, name: str, dtype: object) -> InputError:
    return InputError(f"{uri} holds {name} as {dtype}; quantised weights are not implemented")


def _in_safetensors(uri: str, header_end: int, size: int) -> dict[str, Located]:
    if not LENGTH_BYTES < header_end <= min(size, MAX_JSON_BYTES):
        raise cut_short(uri)
    header, tensors = storage.read(uri, LENGTH_BYTES, header_end), {}
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            if (dtype := _DTYPES.get(entry["dtype"])) is None:
                raise _not_floats(uri, name, entry["dtype"])
            shape = tuple(map(int, entry["shape"]))
            start, end = (header_end + int(offset) for offset in entry["data_offsets"])
            if not header_end <= start == end - math.prod(shape) * dtype.itemsize or end > size:
                raise cut_short(uri)
            strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
            tensors[name] = Located(uri, start, dtype, shape, strides)
    except ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError:
        raise cut_short(uri) from None
    return tensors


def _in_torch_file(uri: str) -> dict[str, Located]:
    files, path = storage.locate(uri)
    try:
        with storage.reaching(uri), files.open(path, "rb", block_size=_ZIP_BLOCK_BYTES) as file:
            state = _load_without_values(uri, file)
    except UnpicklingError:
        raise InputError(
            f"{uri} holds more than tensors, and loading it could run code; save it as safetensors"
        ) from None
    except RuntimeError, EOFError:
        raise cut_short(uri) from None
    if not isinstance(state, dict) or not all(isinstance(each, Tensor) for each in state.values()):
        raise InputError(f"{uri} is not a model's state_dict")
    tensors = {}
    for name, tensor in state.items():
        if tensor.dtype not in _DTYPES.values():
            raise _not_floats(uri, name, tensor.dtype)
        start = tensor.untyped_storage()._checkpoint_offset
        start += tensor.storage_offset() * tensor.itemsize
        tensors[str(name)] = Located(uri, start, tensor.dtype, tuple(tensor.shape), tensor.stride())
    return tensors


def _load_without_values(uri: str, file: IO[bytes]) -> Any:
    """Fake tensors, whose storages know their place in the file."""
    try:
        records = zipfile.ZipFile(file).infolist()
    except zipfile.BadZipFile as error:
        # zipfile words a store's failure as a fault of the file.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise cut_short(uri) from None
    if any(record.compress_type != zipfile.ZIP_STORED for record in records):
        raise InputError(f"{uri} is compressed, which PyTorch's files are not; save it again")
    file.seek(0)
    with FakeTensorMode():
        return torch.load(file, map_location="cpu", weights_only=True)
