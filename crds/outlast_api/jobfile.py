"""From a job file, and the overrides on the command line, to checked jobs."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from outlast_api.chains import Link, link_jobs
from outlast_api.data_spec import Source
from outlast_api.errors import InputError
from outlast_api.job import GROUP, KINDS, NO_TOKEN_CACHE, Job, JobSpec
from outlast_api.model_spec import BYTE_TOKENIZER
from outlast_api.overrides import apply_override
from outlast_api.validation import parse_job
from outlast_api.yaml_input import read_documents

MAX_FILE_BYTES = 2**20
MAX_JOBS = 100


def load_jobs(path: Path, overrides: Sequence[str] = (), only: str | None = None) -> list[Link]:
    """The jobs in a YAML or JSON file, parents first, with their local paths made absolute.

    `only` picks one job, as NAME or KIND/NAME, and keeps the overrides to it. Raises InputError.
    """
    resources = read_resources(path)
    picked = resources if only is None else [_pick(resources, only, path)]
    jobs, wanted = [], set()
    for resource in resources:
        is_picked = any(resource is each for each in picked)
        try:
            job = _checked(resource, overrides if is_picked else (), str(path.parent.resolve()))
        except InputError as error:
            label = f"{_label(resource)}: " if len(resources) > 1 else ""
            raise InputError("\n".join(label + line for line in str(error).split("\n"))) from None
        jobs.append(job)
        wanted |= {job.reference} if is_picked else set()
    return [link for link in link_jobs(jobs) if link.job.reference in wanted]


def read_resources(path: Path) -> list[dict[str, Any]]:
    """A file's jobs as they are written, unchecked."""
    return _job_resources(read_documents(read_small_file(path), str(path)), path)


def load_link(path: Path, overrides: Sequence[str] = (), only: str | None = None) -> Link:
    """For a command that takes one job."""
    links = load_jobs(path, overrides, only)
    if len(links) > 1:
        names = ", ".join(link.job.metadata.name for link in links)
        raise InputError(f"{path}: holds {len(links)} jobs ({names}); choose one with --job NAME")
    return links[0]


def load_job(path: Path, overrides: Sequence[str] = ()) -> Job:
    return load_link(path, overrides).job


def _checked(resource: dict[str, Any], overrides: Sequence[str], folder: str) -> Job:
    for override in overrides:
        resource = apply_override(resource, override)
    job = parse_job(resource)
    return job.model_copy(update={"spec": _anchor(job.spec, folder)})


def read_small_file(path: Path, noun: str = "job file", limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the {noun}: {error.strerror}") from None
    if len(content) > limit:
        raise InputError(f"{path}: a {noun} may be at most {limit // 2**20} MiB")
    return content


def _job_resources(documents: list[Any], path: Path) -> list[dict[str, Any]]:
    # What `kubectl get -o yaml` prints for several resources.
    documents = [item for document in documents for item in _items(document)]
    jobs = documents if len(documents) == 1 else list(filter(_is_outlast_job, documents))
    if len(jobs) > MAX_JOBS:
        raise InputError(f"{path}: holds {len(jobs)} jobs, and the limit is {MAX_JOBS}")
    if not jobs or not isinstance(jobs[0], dict):
        raise InputError(f"{path}: holds no job; expected apiVersion, kind, metadata and spec")
    return jobs


def _items(document: Any) -> list[Any]:
    match document:
        case {"kind": "List", "items": list(items)}:
            return items
    return [document]


def _label(resource: dict[str, Any]) -> str:
    """KIND/NAME, of a resource that has not been checked."""
    metadata = resource.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    return f"{resource.get('kind') or '?'!s:.80}/{name or '?'!s:.253}"


def _pick(resources: list[dict[str, Any]], only: str, path: Path) -> dict[str, Any]:
    found = [each for each in resources if only in (_label(each), _label(each).partition("/")[2])]
    if len(found) != 1:
        choices = ", ".join(map(_label, found or resources))
        raise InputError(f"--job {only:.253}: expected one of the jobs in {path}: {choices}")
    return found[0]


def _is_outlast_job(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    return str(document.get("kind")) in KINDS or GROUP in str(document.get("apiVersion"))


def _anchor(spec: JobSpec, folder: str) -> JobSpec:
    data = {
        key: _anchor_sources(getattr(spec.data, key), folder, f"spec.data.{key}")
        for key in ("sources", "validation")
    }
    phases = list(spec.training.phases)
    for number, phase in enumerate(phases):
        if phase.sources:
            field = f"spec.training.phases[{number}].sources"
            sources = _anchor_sources(phase.sources, folder, field)
            phases[number] = phase.model_copy(update={"sources": sources})
    tokenizer, weights = spec.model.tokenizer, spec.model.weights
    if tokenizer and tokenizer != BYTE_TOKENIZER:
        tokenizer = absolute(tokenizer, folder, "spec.model.tokenizer")
    if weights:
        weights = absolute(weights, folder, "spec.model.weights")
    model: dict[str, object] = {"tokenizer": tokenizer, "weights": weights}
    if parent := spec.model.from_checkpoint:
        output = absolute(parent.output, folder, "spec.model.fromCheckpoint.output")
        model["from_checkpoint"] = parent.model_copy(update={"output": output})
    cache = spec.token_cache
    if cache and cache != NO_TOKEN_CACHE:
        cache = absolute(cache, folder, "spec.tokenCache")
    return spec.model_copy(
        update={
            "token_cache": cache,
            "model": spec.model.model_copy(update=model),
            "data": spec.data.model_copy(update=data),
            "training": spec.training.model_copy(update={"phases": phases}),
            "output": absolute(spec.output, folder, "spec.output"),
        }
    )


def _anchor_sources(sources: list[Source], folder: str, field: str) -> list[Source]:
    return [
        each.model_copy(update={"uri": absolute_pattern(each.uri, folder, f"{field}[{n}].uri")})
        for n, each in enumerate(sources)
    ]


def absolute_pattern(pattern: str, folder: str, field: str) -> str:
    uri = absolute(pattern, folder, field)
    if glob.has_magic(pattern) and not os.path.lexists(uri):
        # In a pattern, the `[1]` of a folder named `runs[1]` must not be one too.
        return absolute(pattern, glob.escape(folder), field)
    return uri


def absolute(uri: str, folder: str, field: str) -> str:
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
