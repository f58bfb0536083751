"""From a job file, and the overrides on the command line, to a checked job."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from outlast_api.data_spec import Source
from outlast_api.errors import InputError
from outlast_api.job import GROUP, PretrainJob, PretrainSpec
from outlast_api.model_spec import BYTE_TOKENIZER
from outlast_api.overrides import apply_override
from outlast_api.validation import parse_job
from outlast_api.yaml_input import read_documents

MAX_FILE_BYTES = 2**20


def load_job(path: Path, overrides: Sequence[str] = ()) -> PretrainJob:
    """The job in a YAML or JSON file, with its local paths made absolute. Raises InputError."""
    resource = _the_job(read_documents(_read(path), str(path)), path)
    for override in overrides:
        resource = apply_override(resource, override)
    job = parse_job(resource)
    return job.model_copy(update={"spec": _anchor(job.spec, str(path.parent.resolve()))})


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the job file: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path}: a job file may be at most {MAX_FILE_BYTES // 2**20} MiB")
    return content


def _the_job(documents: list[Any], path: Path) -> dict[str, Any]:
    jobs = documents if len(documents) == 1 else list(filter(_is_outlast_job, documents))
    if len(jobs) > 1:
        raise InputError(f"{path}: holds {len(jobs)} jobs; give each a file of its own")
    if not jobs or not isinstance(jobs[0], dict):
        raise InputError(f"{path}: holds no job; expected apiVersion, kind, metadata and spec")
    return jobs[0]


def _is_outlast_job(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    return document.get("kind") == "PretrainJob" or GROUP in str(document.get("apiVersion"))


def _anchor(spec: PretrainSpec, folder: str) -> PretrainSpec:
    data = {
        key: [
            _anchor_source(source, folder, f"spec.data.{key}[{index}].uri")
            for index, source in enumerate(getattr(spec.data, key))
        ]
        for key in ("sources", "validation")
    }
    tokenizer = spec.model.tokenizer
    if tokenizer and tokenizer != BYTE_TOKENIZER:
        tokenizer = _absolute(tokenizer, folder, "spec.model.tokenizer")
    return spec.model_copy(
        update={
            "model": spec.model.model_copy(update={"tokenizer": tokenizer}),
            "data": spec.data.model_copy(update=data),
            "output": _absolute(spec.output, folder, "spec.output"),
        }
    )


def _anchor_source(source: Source, folder: str, field: str) -> Source:
    uri = _absolute(source.uri, folder, field)
    if glob.has_magic(source.uri) and not os.path.lexists(uri):
        # In a pattern, the `[1]` of a folder named `runs[1]` must not be one too.
        uri = _absolute(source.uri, glob.escape(folder), field)
    return source.model_copy(update={"uri": uri})


def _absolute(uri: str, folder: str, field: str) -> str:
    path = uri.removeprefix("file://").removeprefix("local://")
    if "://" in path:
        _check_scheme(path.partition("://")[0], field)
        return uri
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def _check_scheme(scheme: str, field: str) -> None:
    # Only here, so that a job with local paths loads without it.
    from fsspec import available_protocols

    for protocol in scheme.split("::"):
        if protocol not in available_protocols():
            raise InputError(
                f"{field}: unknown URI scheme {protocol!r}; use a path, or an fsspec URI "
                "such as s3://bucket/folder"
            )
