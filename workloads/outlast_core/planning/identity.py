"""Whether two specs describe the same result."""

import json
from collections.abc import Iterator
from typing import Any

from outlast_api.job import JobSpec, kind_of

_LABELS = {"__all__": {"name"}}
_EDITABLE = (
    *("phases", "tokens", "steps", "epochs", "schedule"),
    *("validation_every", "validation_samples"),
)
DEFAULTED = ("learning_rate", "global_batch_size")


def first_difference(stored: JobSpec, given: JobSpec) -> str | None:
    """A sentence on the first result-defining field that differs, or None if there is none."""
    if stored.objective != given.objective:
        return f"kind is {kind_of(given)}, but was {kind_of(stored)} when the job started"
    return next(_differences("spec", defining(stored), defining(given)), None)


def fixed_difference(stored: JobSpec, given: JobSpec) -> str | None:
    """The same, among the fields that no edit may change."""
    # A default may be written out, so that it does not move with the length.
    unset = (name for name in DEFAULTED if getattr(stored.training, name) is None)
    free = {name: getattr(stored.training, name) for name in (*_EDITABLE, *unset)}
    training = given.training.model_copy(update=free)
    return first_difference(stored, given.model_copy(update={"training": training}))


def defining(spec: JobSpec, exclude_defaults: bool = False) -> dict[str, Any]:
    """The fields that the result depends on."""
    return spec.model_dump(
        mode="json",
        include={"model", "data", "training"},
        exclude={
            "data": {"sources": _LABELS, "validation": _LABELS},
            "training": {"phases": {"__all__": {"sources": _LABELS}}},
        },
        exclude_defaults=exclude_defaults,
    )


def _differences(path: str, stored: Any, given: Any) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in stored:
            yield from _differences(f"{path}.{key}", stored[key], given[key])
    elif isinstance(stored, list) and isinstance(given, list):
        for index in range(max(len(stored), len(given))):
            items = (side[index] if index < len(side) else None for side in (stored, given))
            yield from _differences(f"{path}[{index}]", *items)
    elif stored != given:
        yield f"{path} is {_show(given)}, but was {_show(stored)} when the job started"


def _show(value: Any) -> str:
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item is not None}
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
