"""Every step that any attempt took, as one table."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from outlast_api.errors import InputError
from outlast_api.schema import Record
from outlast_core import storage
from outlast_core.output.history import Segment, segments

type Steps = NDArray[np.void]
"""With the fields of `_Line`, and `epoch`."""
type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]

_YEAR_5000 = 9.6e10


class _Line(Record, extra="ignore"):
    step: int = Field(ge=1)
    time: float = Field(ge=0, lt=_YEAR_5000)
    loss: float
    grad_norm: float
    learning_rate: float
    step_tokens: int
    total_tokens: int
    attempt: int
    nodes: int
    dp: int
    tp: int
    pp: int
    validation_loss: float = math.nan
    reward_margin: float = math.nan
    reward_accuracy: float = math.nan
    validation_reward_margin: float = math.nan
    validation_reward_accuracy: float = math.nan


_values_of = attrgetter(*_Line.model_fields)
_COLUMNS = np.dtype(
    [("epoch", int), *((name, field.annotation) for name, field in _Line.model_fields.items())]
)


def read_steps(output: str) -> Steps:
    """In the order in which they were taken."""
    listed = segments(output)
    with ThreadPoolExecutor(32) as pool:
        files = pool.map(lambda segment: storage.read(segment.uri(output)), listed)
        parts = [_parse(output, *each) for each in zip(listed, files, strict=True)]
    return np.concatenate([np.empty(0, _COLUMNS), *parts])


def _parse(output: str, segment: Segment, content: bytes) -> Steps:
    lines = content.splitlines() or [b""]
    part = np.empty(len(lines), _COLUMNS)
    for index, line in enumerate(lines):
        try:
            part[index] = (segment.epoch, *_values_of(_Line.model_validate_json(line)))
        except ValidationError, OverflowError:
            raise InputError(f"{segment.uri(output)}, line {index + 1}: is damaged") from None
    return part


def in_force(steps: Steps) -> NDArray[np.bool]:
    """Marks those that `outlast history` prints."""
    numbers = steps["step"]
    marks = np.zeros(len(steps), bool)
    marks[len(steps) - 1 - np.unique(numbers[::-1], return_index=True)[1]] = True
    return marks & (numbers <= numbers[-1]) if len(steps) else marks


def attempts_in(steps: Steps) -> list[slice]:
    changes = (np.diff(steps["epoch"]) != 0) | (np.diff(steps["attempt"]) != 0)
    starts = [0, *(np.flatnonzero(changes) + 1).tolist()] if len(steps) else []
    return [slice(*bounds) for bounds in pairwise([*starts, len(steps)])]
