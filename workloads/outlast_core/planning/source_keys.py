"""Tells a job's sources apart, so that one is known again wherever a spec names it."""

import json
from collections import Counter
from typing import NamedTuple

from outlast_api.data_spec import Source
from outlast_api.job import JobSpec
from outlast_core.data.prepared import PreparedData, PreparedSource


class Named(NamedTuple):
    path: str
    """Its place in the spec, such as `spec.data.sources[0]`."""
    source: Source


NamedSources = dict[str, Named]
"""By key."""


def named(path: str, sources: list[Source]) -> NamedSources:
    """One list may name the same files twice, and they are then two sources."""
    found, seen = {}, Counter[tuple[str, str]]()
    for index, source in enumerate(sources):
        seen[files := (source.uri.rstrip("/"), source.text_field)] += 1
        found[json.dumps([*files, seen[files]])] = Named(f"{path}[{index}]", source)
    return found


def mixes_of(spec: JobSpec) -> dict[int, NamedSources]:
    """By first step, in order. `data.sources` are at 0."""
    mixes = {0: named("spec.data.sources", spec.data.sources)}
    for number, phase in enumerate(spec.training.phases):
        if phase.sources:
            path = f"spec.training.phases[{number}].sources"
            mixes[phase.from_step] = named(path, phase.sources)
    return dict(sorted(mixes.items()))


def training_sources(spec: JobSpec) -> NamedSources:
    """In the order in which the run comes to them, so that no later phase renumbers one."""
    found: NamedSources = {}
    for mix in mixes_of(spec).values():
        found |= {key: each for key, each in mix.items() if key not in found}
    return found


def with_keys(data: PreparedData, spec: JobSpec) -> PreparedData:
    """For data that was prepared from `spec.data`, source by source."""

    def keyed(prepared: list[PreparedSource], sources: list[Source]) -> list[PreparedSource]:
        pairs = zip(prepared, named("", sources), strict=False)
        known = [each.model_copy(update={"key": each.key or key}) for each, key in pairs]
        return known + prepared[len(known) :]

    sources = keyed(data.sources, spec.data.sources)
    validation = keyed(data.validation, spec.data.validation)
    return data.model_copy(update={"sources": sources, "validation": validation})
