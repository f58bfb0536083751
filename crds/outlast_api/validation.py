"""Checks a job resource, with messages that name the field."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from outlast_api.errors import InputError
from outlast_api.job import PretrainJob


def parse_job(resource: Any) -> PretrainJob:
    """Raises InputError, with one line for each wrong field."""
    kind = resource.get("kind") if isinstance(resource, dict) else None
    if kind not in (None, "PretrainJob"):
        # Its fields would only add errors that say nothing.
        raise InputError(f"kind: {kind!s:.80} is not supported; expected PretrainJob")
    try:
        return PretrainJob.model_validate(resource)
    except ValidationError as error:
        raise InputError("\n".join(map(_describe, error.errors()))) from None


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
