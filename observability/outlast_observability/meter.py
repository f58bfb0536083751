"""What the latest steps say of a job's learning and its speed."""

import time
from collections import Counter, deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from outlast_core.attempt import StepResult
from outlast_core.data.prepared import PreparedData, labels_of
from outlast_observability.metrics import PEAK_SECONDS, RECENT_STEPS


def source_names(data: PreparedData) -> list[str]:
    return labels_of(data.sources, "sources")


class Peaks(NamedTuple):
    loss: float | None = None
    grad_norm: float | None = None
    seconds: float | None = None


class _Mark(NamedTuple):
    heard_at: float
    loss: float
    grad_norm: float
    seconds: float | None


class StepMeter:
    """Reading it changes nothing, so any number of scrapers see the same."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.last: StepResult | None = None
        self.validated: StepResult | None = None
        """The latest step with a validation loss."""
        self.source_losses: dict[int, float] = {}
        self._clock, self._attempt = clock, 0
        self._recent: deque[StepResult] = deque(maxlen=RECENT_STEPS + 1)
        self._marks: deque[_Mark] = deque()

    def add(self, result: StepResult, attempt: int) -> None:
        if attempt != self._attempt:
            self._attempt = attempt
            self._recent.clear()
        seconds = result.time - self._recent[-1].time if self._recent else None
        self._marks.append(_Mark(self._clock(), result.loss, result.grad_norm, seconds))
        self._forget_old_marks()
        self._recent.append(result)
        self.last = result
        if result.validation_loss is not None:
            self.validated = result
        if result.details:
            self.source_losses |= result.details.source_losses

    @property
    def step_seconds(self) -> float | None:
        steps = self._recent
        seconds = steps[-1].time - steps[0].time if steps else 0.0
        return seconds / (len(steps) - 1) if seconds > 0 else None

    @property
    def tokens_per_second(self) -> float | None:
        if not (seconds := self.step_seconds):
            return None
        steps = self._recent
        return (steps[-1].total_tokens - steps[0].total_tokens) / (len(steps) - 1) / seconds

    @property
    def phase_seconds(self) -> dict[str, float]:
        """The mean over the same steps as `step_seconds`."""
        timed = [step.details for step in islice(self._recent, 1, None) if step.details]
        sums = Counter[str]()
        for details in timed:
            sums.update(details.phase_seconds)
        return {phase: seconds / len(timed) for phase, seconds in sums.items()}

    @property
    def peaks(self) -> Peaks:
        self._forget_old_marks()
        _, *columns = zip(*self._marks, strict=True) if self._marks else [()]
        known = ([value for value in column if value is not None] for column in columns)
        return Peaks(*(max(values, default=None) for values in known))

    def _forget_old_marks(self) -> None:
        oldest = self._clock() - PEAK_SECONDS
        while len(self._marks) > 1 and self._marks[0].heard_at < oldest:
            self._marks.popleft()
