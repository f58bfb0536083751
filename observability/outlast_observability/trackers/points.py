"""What trackers show of each step: its row of the history, and for some steps the details."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from outlast_core.attempt import StepDetails, StepResult
from outlast_core.output.history import read_segments, segments

_TAGS = {
    "loss": "train/loss",
    "gradNorm": "train/gradient_norm",
    "learningRate": "train/learning_rate",
    "rewardMargin": "train/reward_margin",
    "rewardAccuracy": "train/reward_accuracy",
    "validationLoss": "validation/loss",
    "validationBitsPerByte": "validation/bits_per_byte",
    "validationRewardMargin": "validation/reward_margin",
    "validationRewardAccuracy": "validation/reward_accuracy",
}
DETAILED_STEPS = 10_000
DETAILS_KEPT = 500
_DETAIL_SECONDS = 1.0
_JUMP = 2.0


class Position(NamedTuple):
    """Orders steps by when they were taken."""

    epoch: int = 0
    attempt: int = 0
    step: int = 0


class Point(NamedTuple):
    position: Position
    time: float
    values: dict[str, float]


class Points:
    """One thread may call `step_done` while others read."""

    def __init__(self, output: str, epoch: int, steps: int, sources: Sequence[str]) -> None:
        self._output, self._epoch, self._steps, self._sources = output, epoch, steps, sources
        self._stride = math.ceil(steps / DETAILED_STEPS)
        self._details: dict[Position, dict[str, float]] = {}
        self._detailed: tuple[int, StepResult] | None = None

    def step_done(self, result: StepResult, attempt: int, more: Mapping[str, float | None]) -> None:
        """Keeps what the history does not. `more` has further values, by tag."""
        if not self._deserves_details(result, attempt):
            return
        self._detailed = attempt, result
        values = self._named(result.details or StepDetails())
        values["run/total_tokens"] = result.total_tokens
        values |= {tag: value for tag, value in more.items() if value is not None}
        self._details[Position(self._epoch, attempt, result.step)] = values
        if len(self._details) > DETAILS_KEPT:
            del self._details[next(iter(self._details))]

    def after(self, done: Position) -> Iterator[list[Point]]:
        """The stored steps that were taken after `done`, a segment at a time."""
        # A head that has been replaced leaves its successor's steps alone.
        listed = [segment for segment in segments(self._output) if segment.epoch <= self._epoch]
        start = max((i for i, segment in enumerate(listed) if segment <= done), default=0)
        for segment in listed[start:]:
            # One by one, since all at once would hold a long history in memory.
            [(_, rows)] = read_segments(self._output, [segment], json.loads)
            points = []
            for row in rows:
                if (position := Position(segment.epoch, segment.attempt, row["step"])) > done:
                    values = {tag: row[key] for key, tag in _TAGS.items() if key in row}
                    by_source = row.get("validationBitsPerByteBySource", {})
                    values |= {f"bits_per_byte_by_source/{k}": v for k, v in by_source.items()}
                    values |= self._details.get(position, {})
                    points.append(Point(position, row["time"], values))
            if points:
                yield points

    def _deserves_details(self, result: StepResult, attempt: int) -> bool:
        # TensorBoard's fast loader drops a curve's void steps only at that curve's next value.
        if not self._detailed or self._detailed[0] != attempt:
            return True
        last = self._detailed[1]
        return (
            result.step == self._steps
            # It is at a spike that one asks which layer it came from.
            or result.grad_norm > _JUMP * last.grad_norm
            or (
                result.step - last.step >= self._stride
                and result.time - last.time >= _DETAIL_SECONDS
            )
        )

    def _named(self, details: StepDetails) -> dict[str, float]:
        groups: dict[str, Mapping[str, float]] = {
            "loss_by_source": {self._sources[i]: v for i, v in details.source_losses.items()},
            # Padded, since W&B sorts its panels as text.
            "gradient_norm_by_layer": {k.zfill(3): v for k, v in details.layer_grad_norms.items()},
            "seconds_by_phase": {str(k): v for k, v in details.phase_seconds.items()},
        }
        return {f"{group}/{k}": v for group, values in groups.items() for k, v in values.items()}
