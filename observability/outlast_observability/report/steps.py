"""Every step that any attempt took, as one table."""

import math
from itertools import pairwise
from operator import attrgetter
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from outlast_api.schema import Record
from outlast_core.output.history import read_segments, segments

type Steps = NDArray[np.void]
"""With the fields of `_Line`, and `epoch`."""
type Floats = NDArray[np.float64]
type Indices = NDArray[np.intp]

_YEAR_5000 = 9.6e10
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class _Line(Record, extra="ignore"):
    step: _Count = Field(gt=0)
    time: float = Field(ge=0, lt=_YEAR_5000)
    loss: float
    grad_norm: float
    learning_rate: float
    step_tokens: _Count
    total_tokens: _Count
    attempt: _Count
    nodes: _Count
    dp: _Count
    tp: _Count
    pp: _Count
    validation_loss: float = math.nan
    validation_bits_per_byte: float = math.nan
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
    parts = [
        np.array([(segment.epoch, *_values_of(line)) for line in lines], _COLUMNS)
        for segment, lines in read_segments(output, segments(output), _Line.model_validate_json)
    ]
    return np.concatenate([np.empty(0, _COLUMNS), *parts])


def attempts_in(steps: Steps) -> list[slice]:
    changes = (np.diff(steps["epoch"]) != 0) | (np.diff(steps["attempt"]) != 0)
    starts = [0, *(np.flatnonzero(changes) + 1).tolist()] if len(steps) else []
    return [slice(*bounds) for bounds in pairwise([*starts, len(steps)])]
