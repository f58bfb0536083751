"""The JSON files of a Hugging Face folder."""

import json
from typing import Any

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.files import current_version

CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
INDEX_NAME = "model.safetensors.index.json"
# In the order that `transformers` prefers them.
ENTRY_NAMES = ("model.safetensors", INDEX_NAME, "pytorch_model.bin", "pytorch_model.bin.index.json")

MAX_JSON_BYTES = 100 * 2**20


def read_object(uri: str) -> dict[str, Any]:
    if current_version(uri).size > MAX_JSON_BYTES:
        raise InputError(f"{uri} is larger than {MAX_JSON_BYTES >> 20} MiB")
    try:
        content = json.loads(storage.read(uri))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{uri} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{uri} is not a JSON object")
    return content


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def read_index(uri: str) -> dict[str, str]:
    """For each tensor, the name of its file."""
    files = read_object(uri).get("weight_map")
    if not files or not isinstance(files, dict):
        raise InputError(f"{uri} has no weight_map")
    for tensor, name in files.items():
        if not isinstance(name, str) or not name or "/" in name or "\0" in name:
            raise InputError(f"{uri} puts {tensor} in {name!r}, which is no file beside it")
    return files
