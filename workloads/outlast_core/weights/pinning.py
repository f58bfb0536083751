"""Finds what a URI of weights names, and pins it."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from outlast_api.architecture import Architecture
from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data.files import (
    CONCURRENT_READS,
    blaming,
    content_digest,
    current_version,
    first_reading,
    with_digest,
)
from outlast_core.output.manifest import MANIFEST_NAME
from outlast_core.weights import hub
from outlast_core.weights.config import architecture_of, trained_positions
from outlast_core.weights.documents import (
    CONFIG_NAME,
    ENTRY_NAMES,
    GENERATION_CONFIG_NAME,
    is_index,
    read_index,
    read_object,
)
from outlast_core.weights.outputs import find_checkpoint, finished_model, stop_ids_of
from outlast_core.weights.source import HUB_SCHEME, WeightsSource

_DESCRIPTIONS = (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
# An export writes its own ids, and transformers takes a file with `_from_model_config` for stale.
_NOT_HANDED_ON = re.compile(r"_.*|(bos|eos|pad)_token_id|transformers_version")


@dataclass(frozen=True)
class Pinned:
    model: Architecture
    source: WeightsSource
    tokenizer: str
    """The folder for tokenizer.json, tokenizer_config.json and chat_template.jinja. It may lack
    any of them."""
    stop_ids: tuple[int, ...]
    """The tokens at which the model's generation ends, as far as it says."""


def pin_weights(uri: str, field: str = "spec.model.weights") -> Pinned:
    """Reads no tensor. Raises InputError, which starts with `field`, or StoreUnavailableError."""
    with first_reading(field):
        if uri.startswith(HUB_SCHEME):
            return _pin_hub(uri)
        uri = uri.rstrip("/")
        names = storage.names(uri)
        if CONFIG_NAME in names:
            return _pin_folder(uri, names)
        if MANIFEST_NAME in names:
            return _pin_checkpoint(uri)
        if "log" in names:
            folder = finished_model(uri)
            return _pin_folder(folder, storage.names(folder))
        raise _not_a_model(uri, names)


def _not_a_model(uri: str, names: list[str]) -> InputError:
    if "adapter_config.json" in names:
        return InputError(f"{uri} is an adapter, which is not implemented; merge it into its model")
    problem = f"has no {CONFIG_NAME}" if names else "does not exist, or is empty"
    return InputError(
        f"{uri} {problem}; name hf://ORG/NAME, a Hugging Face folder, "
        "or a job's output or checkpoint"
    )


def _pin_hub(given: str) -> Pinned:
    uri, commit, names = hub.look_up(given)
    if CONFIG_NAME not in names:
        raise _not_a_model(uri, names)
    if hub.is_offline() and set(names).isdisjoint(ENTRY_NAMES):
        raise InputError(f"the weights of {uri} are not in the cache, and HF_HUB_OFFLINE is set")
    paths = [hub.fetch(uri, commit, name) for name in _DESCRIPTIONS if name in names]
    folder = os.path.dirname(paths[0])
    model, stop_ids, generation = _describe(folder, names, uri)
    entry = _entry(uri, names)
    source = WeightsSource(kind="hub", uri=uri, commit=commit, entry=entry, generation=generation)
    return Pinned(model, source, folder, stop_ids)


def _pin_folder(uri: str, names: list[str]) -> Pinned:
    model, stop_ids, generation = _describe(uri, names, uri)
    entry = _entry(uri, names)
    files = [entry]
    if is_index(entry):
        files += sorted(set(read_index(storage.join(uri, entry)).values()))
    with ThreadPoolExecutor(CONCURRENT_READS) as pool:
        found = pool.map(current_version, map(partial(storage.join, uri), files))
        versions = dict(zip(files, found, strict=True))
    source = WeightsSource(
        kind="folder", uri=uri, entry=entry, versions=versions, generation=generation
    )
    return Pinned(model, source, uri, stop_ids)


def _pin_checkpoint(uri: str) -> Pinned:
    """The manifest holds checksums that cover every tensor."""
    output, job, _ = find_checkpoint(uri)
    manifest = storage.join(uri, MANIFEST_NAME)
    versions = {MANIFEST_NAME: with_digest(current_version(manifest), content_digest(manifest))}
    generation = job.weights.generation if job.weights else {}
    source = WeightsSource(
        kind="checkpoint", uri=uri, entry=MANIFEST_NAME, versions=versions, generation=generation
    )
    model = job.model.model_copy(update={"max_positions": trained_positions(job.model, job.data)})
    return Pinned(model, source, storage.join(output, "tokenizer"), tuple(stop_ids_of(job)))


def _entry(uri: str, names: list[str]) -> str:
    for name in ENTRY_NAMES:
        if name in names:
            return name
    raise InputError(f"{uri} has no weights: none of {', '.join(ENTRY_NAMES)}")


def _describe(
    folder: str, names: list[str], shown: str
) -> tuple[Architecture, tuple[int, ...], dict[str, Any]]:
    """The model, its stop ids, and its other settings for generation."""
    config = read_object(storage.join(folder, CONFIG_NAME))
    with blaming(storage.join(shown, CONFIG_NAME)):
        model = architecture_of(config)
    name, ends = CONFIG_NAME, config.get("eos_token_id")
    generation: dict[str, Any] = {}
    if GENERATION_CONFIG_NAME in names:
        generation = read_object(storage.join(folder, GENERATION_CONFIG_NAME))
        if generation.get("eos_token_id") is not None:
            name, ends = GENERATION_CONFIG_NAME, generation["eos_token_id"]
    ids = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if not all(type(end) is int and end in range(model.vocab_size) for end in ids):
        raise InputError(
            f"{storage.join(shown, name)}: eos_token_id should be one or more of the model's ids"
        )
    kept = {key: value for key, value in generation.items() if not _NOT_HANDED_ON.fullmatch(key)}
    return model, tuple(ids), kept
