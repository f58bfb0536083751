"""Tells a lasting loss spike from noise, and decides how to get past it."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice, pairwise
from statistics import median
from typing import NamedTuple

from outlast_api.training_spec import TrainingPhase
from outlast_core.output.log import Rollback
from outlast_core.output.retention import SPIKE_WINDOW_STEPS

LASTING_STEPS = 8
BASELINE_STEPS = 64
_FEWEST_BASELINE_STEPS = 16
_SIGMAS, _SMALLEST_RISE = 6, 0.25
# For normal noise, the median distance between two draws, in standard deviations.
_MEDIAN_DISTANCE = 0.954
# Rounding can move the onset of one and the same spike by a step or two.
_ONSET_SLACK = 2
_STEPS_BACK = (0, 4, 16)
SKIP_TRIES = len(_STEPS_BACK)


class Step(NamedTuple):
    step: int
    loss: float
    grad_norm: float


class Trouble(NamedTuple):
    onset: int
    suspects: range
    """The steps whose batches are most likely to blame."""
    message: str


def spike_level(losses: Sequence[float]) -> float:
    """The noise is taken from neighbours, so that a falling loss does not count as noise."""
    sigma = median(abs(b - a) for a, b in pairwise(losses)) / _MEDIAN_DISTANCE
    return median(losses[-BASELINE_STEPS // 2 :]) + max(_SIGMAS * sigma, _SMALLEST_RISE)


def _latest_start(fresh_starts: Sequence[int], step: int) -> int:
    return max((start for start in fresh_starts if start <= step), default=1)


class Losses:
    """The latest steps in force."""

    def __init__(self, steps: Iterable[Step], fresh_starts: Sequence[int] = ()) -> None:
        self._fresh_starts = fresh_starts
        self._steps = deque(steps, maxlen=4 * BASELINE_STEPS)
        self._quiet_until = 0

    def rewind(self, step: int) -> None:
        while self._steps and self._steps[-1].step > step:
            self._steps.pop()
        self._quiet_until = 0

    def usual_grad_norm(self) -> float | None:
        return (
            median(s.grad_norm for s in self._last(_FEWEST_BASELINE_STEPS)) if self._steps else None
        )

    def add(self, step: Step) -> Trouble | None:
        self._steps.append(step)
        since = _latest_start(self._fresh_starts, step.step)
        losses = [s.loss for s in self._last(BASELINE_STEPS + LASTING_STEPS) if s.step >= since]
        baseline, latest = losses[:-LASTING_STEPS], losses[-LASTING_STEPS:]
        if step.step < self._quiet_until or len(baseline) < _FEWEST_BASELINE_STEPS:
            return None
        if min(latest) <= spike_level(baseline):
            return None
        self._quiet_until = step.step + BASELINE_STEPS
        onset = step.step - LASTING_STEPS + 1
        message = (
            f"the loss rose from about {median(baseline[-LASTING_STEPS:]):.3f} to "
            f"{max(latest):.3f}, and has been high since step {onset}"
        )
        # A step's loss shows the harm that the step before did to the weights.
        return Trouble(onset, range(onset - 1, step.step + 1), message)

    def _last(self, count: int) -> list[Step]:
        return list(islice(reversed(self._steps), count))[::-1]


class Rollbacks:
    """First a plain replay. If the trouble returns, ever wider skips."""

    def __init__(
        self,
        last: Rollback | None,
        reached: int,
        fresh_starts: Sequence[int] = (),
        floors: Sequence[int] = (),
    ) -> None:
        self._fresh_starts, self._floors = fresh_starts, floors
        self.skipped = last.skipped if last else []
        self._open = last if last and reached < self._closing_step(last) else None

    @property
    def under_way(self) -> bool:
        return self._open is not None

    def give_up(self) -> None:
        self._open = None

    def next(self, trouble: Trouble, epoch: int, attempt: int) -> Rollback | None:
        """None when the tries are used up."""
        last, suspects = self._open, trouble.suspects
        tries = last.tries + 1 if last else 1
        if tries > 1 + SKIP_TRIES:
            return None
        floor = _latest_start(self._floors, suspects.stop - 1)
        start = max(suspects.start, floor)
        # In a replay, trouble at another step is no sign of a bad batch.
        if last and (last.tries > 1 or abs(trouble.onset - last.onset) <= _ONSET_SLACK):
            floor = max(floor, _latest_start(self._fresh_starts, start))
            start = max(floor, start - _STEPS_BACK[tries - 2])
            self._skip(start, suspects.start + len(suspects) * 4 ** (tries - 2))
        self._open = Rollback(
            epoch=epoch,
            attempt=attempt,
            from_step=start,
            onset=trouble.onset,
            tries=tries,
            skipped=self.skipped,
        )
        return self._open

    def passed(self, step: int, last_step: int) -> Rollback | None:
        """The rollback whose trouble is over with this step."""
        if not self._open or step < min(self._closing_step(self._open), last_step):
            return None
        closed, self._open = self._open, None
        return closed

    def _skip(self, start: int, resume: int) -> None:
        """Gives step `start` the batch of step `resume`, and lets no skipped one come back."""
        later = sum(phase.skip_steps for phase in self.skipped if phase.from_step >= start)
        phase = TrainingPhase.model_construct(from_step=start, skip_steps=resume - start + later)
        self.skipped = [*(p for p in self.skipped if p.from_step < start), phase]

    @staticmethod
    def _closing_step(rollback: Rollback) -> int:
        replay = rollback.tries == 1
        return rollback.onset + (LASTING_STEPS + _ONSET_SLACK if replay else SPIKE_WINDOW_STEPS)
