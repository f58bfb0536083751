"""Where a job's time goes."""

from collections import deque
from statistics import median
from typing import Literal, get_args

from outlast_core.output.experience import Experience, Interruption

Fault = Literal["node", "rank", "hang", "numerics", "memory", "store", "head"]
Loss = Literal[Fault, "start", "resize", "saving"]
FAULTS: tuple[Fault, ...] = get_args(Fault)
LOSSES: tuple[Loss, ...] = get_args(Loss)


class Timesheet:
    """Time is lost from a fault until a new highest step is finished, less one normal step."""

    def __init__(self, experience: Experience, highest_step: int, now: float) -> None:
        self.progressed_at = now
        self._experience, self._highest_step = experience, highest_step
        self._cause: Loss | None = "start"
        self._steps: deque[float] = deque(maxlen=32)
        died_at = experience.booked_until
        # Another machine's clock may be ahead.
        experience.booked_until = now if died_at is None else min(died_at, now)
        if died_at is not None:
            self.failed("head", experience.booked_until)

    @property
    def usual_step(self) -> float:
        return median(self._steps or [0.0])

    @property
    def longest_step(self) -> float:
        return max(self._steps, default=0.0)

    @property
    def goodput(self) -> float | None:
        useful = self._experience.useful_seconds
        return useful / (useful + sum(self._experience.lost_seconds.values())) if useful else None

    def failed(self, cause: Fault, now: float, machine: str = "") -> None:
        self.pass_time(now)
        experience = self._experience
        if self._cause not in FAULTS:
            experience.recovery_seconds = 0.0
        experience.failed_attempts[cause] = experience.failed_attempts.get(cause, 0) + 1
        experience.interruptions[cause] = Interruption(time=now, machine=machine)
        self._cause = cause

    def paused(self, now: float, for_good: bool) -> None:
        """For a change of nodes, or for a stop."""
        self.pass_time(now)
        self._cause = "saving" if for_good else "resize"
        if not for_good:
            self._experience.interruptions["resize"] = Interruption(time=now)

    def pass_time(self, now: float) -> None:
        if self._cause and (seconds := self._unbooked(now) - self.usual_step) > 0:
            self._lose(self._cause, seconds)
            self._experience.booked_until = now - self.usual_step

    def step_done(self, step: int, seconds: float | None, now: float) -> None:
        """`seconds` is None for an attempt's first step."""
        self.progressed_at = now
        if step > self._highest_step:
            self.pass_time(now)
            self._experience.useful_seconds += self._unbooked(now)
            self._highest_step, self._experience.booked_until, self._cause = step, now, None
        else:
            self._experience.repeated_steps += 1
        if seconds is not None:
            self._steps.append(seconds)

    def spent_on_saving(self, seconds: float) -> None:
        if not self._cause:
            seconds = min(seconds, self._experience.useful_seconds)
            self._experience.useful_seconds -= seconds
            self._lose("saving", seconds)

    def _unbooked(self, now: float) -> float:
        assert self._experience.booked_until is not None
        return now - self._experience.booked_until

    def _lose(self, cause: Loss, seconds: float) -> None:
        experience = self._experience
        experience.lost_seconds[cause] = experience.lost_seconds.get(cause, 0.0) + seconds
        if cause in FAULTS:
            experience.recovery_seconds = (experience.recovery_seconds or 0.0) + seconds
