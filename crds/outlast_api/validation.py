"""Checks a job resource, with messages that name the field."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from outlast_api.errors import InputError
from outlast_api.job import KINDS, Job


def parse_job(resource: Any) -> Job:
    """Raises InputError, with one line for each wrong field."""
    kind = resource.get("kind") if isinstance(resource, dict) else None
    if kind is not None and str(kind) not in KINDS:
        # Its fields would only add errors that say nothing.
        raise InputError(f"kind: {kind!s:.80} is not supported; expected {', '.join(KINDS)}")
    if kind is None and isinstance(resource, dict):
        raise InputError(f"kind: is required; expected {', '.join(KINDS)}")
    try:
        return KINDS.get(str(kind), Job).model_validate(resource)
    except ValidationError as error:
        raise input_error(error) from None


def input_error(error: ValidationError) -> InputError:
    return InputError("\n".join(map(_describe, error.errors())))


def _describe(error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    parts = [*error["loc"], context["path"]] if error["type"] == "field" else error["loc"]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
    match error["type"]:
        case "field":
            message = error["msg"]
        case "value_error":
            message = str(context["error"])
        case "missing":
            message = "is required"
        case "model_type":
            message = f"should be a mapping of fields, not {error['input']!r:.80}"
        case "too_short" | "too_long" | "string_too_short" | "string_too_long":
            message = error["msg"].replace(" after validation", "").split(" ", 1)[1]
        case _:
            message = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}"
    return f"{path.removeprefix('.') or 'the job'}: {message}"
