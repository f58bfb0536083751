"""Base classes of everything that is written as JSON or YAML."""

import difflib
import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

_LONG_JSON_BYTES = 4 * 2**20

# Strict, so that `steps: true` is an error here as it is in Kubernetes.
Count = Annotated[int, Field(strict=True, ge=1)]
Natural = Annotated[int, Field(strict=True, ge=0)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1, max_length=4096)]


def _check_location(given: str) -> str:
    if not given.strip():
        raise ValueError("should not be blank")
    if re.search(r"[\x00-\x1f]", given):
        raise ValueError(f"should not hold a control character, as {given!r:.80} does")
    # As a path, it would quietly put a job's checkpoints in a local folder named `s3:`.
    if scheme := re.match(r"([a-z][a-z0-9]+):/(?!/)", given):
        raise ValueError(f"a URI needs two slashes, as in {scheme[1]}://")
    return given


def _refuse_booleans(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError(f"should be a number, not {given}")
    return given


# For a Literal of integers, which takes True for 1 even when it is strict.
NotBoolean = BeforeValidator(_refuse_booleans)

# A path or a URI.
Location = Annotated[Text, AfterValidator(_check_location)]


@contextmanager
def parsing(size: int) -> Iterator[None]:
    """A long list of shards makes no garbage, and looking for some would double its time."""
    if size < _LONG_JSON_BYTES or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # Straight to the oldest generation, unless this process keeps its objects frozen.
        keeps_frozen = gc.get_freeze_count()
        gc.freeze()
        if not keeps_frozen:
            gc.unfreeze()
        gc.enable()


class Record(BaseModel):
    """An immutable value with snake_case attributes and camelCase keys."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        with parsing(len(json_data)):
            return super().model_validate_json(json_data, **options)


class Section(Record):
    """A part of a job file. Its attributes' docstrings become the CRD's descriptions."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known:
                nearest = difflib.get_close_matches(str(key), known, n=1)
                hint = f"did you mean {nearest[0]}?" if nearest else f"expected {', '.join(known)}"
                raise field_error(str(key), f"unknown field; {hint}")
        # Kubernetes drops a null field, so that its default applies.
        return {key: value for key, value in given.items() if value is not None}


def field_error(path: str, message: str) -> PydanticCustomError:
    """An error about the field at `path`, below the section whose validator raises it."""
    return PydanticCustomError("field", "{message}", {"path": path, "message": message})
