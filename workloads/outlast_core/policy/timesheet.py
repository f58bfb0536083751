"""Where a job's time goes."""

from collections import deque
from statistics import median
from typing import Literal, get_args

from outlast_core.output.experience import Experience, Interruption

Fault = Literal["node", "rank", "hang", "numerics", "memory", "store", "head"]
Loss = Literal[Fault, "start", "resize", "handover", "saving"]
FAULTS: tuple[Fault, ...] = get_args(Fault)
LOSSES: tuple[Loss, ...] = get_args(Loss)


class Timesheet:
    """Time is lost from a fault until a new highest step is finished, less one normal step."""

    def __init__(
        self,
        experience: Experience,
        highest_step: int,
        now: float,
        nodes_since: float | None = None,
    ) -> None:
        """`nodes_since` is since when the job has held nodes without a break, if it does."""
        self._experience, self._highest_step = experience, highest_step
        self._cause: Loss | None = "start"
        self._steps: deque[float] = deque(maxlen=32)
        self.head_died = experience.head_at_work
        # Another machine's clock may be ahead.
        ended_at = min(experience.booked_until, now)
        # The time between two heads costs nothing if the job was suspended, queued or failed.
        self.held = nodes_since is not None and nodes_since <= ended_at
        self._take_over(ended_at, now)

    def _take_over(self, ended_at: float, now: float) -> None:
        experience = self._experience
        experience.booked_until = ended_at if self.held else now
        experience.progressed_at = min(experience.progressed_at, now) if self.held else now
        if self.head_died:
            self.failed("head", ended_at)
        elif self.held:
            self.paused("handover", ended_at)
        experience.head_at_work = True

    @property
    def usual_step(self) -> float:
        """Under this head."""
        return self._experience.usual_step if self._steps else 0.0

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

    def paused(self, cause: Literal["resize", "handover", "saving"], now: float) -> None:
        self.pass_time(now)
        self._cause = cause
        if cause != "saving":
            self._experience.interruptions[cause] = Interruption(time=now)

    def pass_time(self, now: float) -> None:
        experience = self._experience
        if self._cause and (seconds := now - experience.usual_step - experience.booked_until) > 0:
            self._lose(self._cause, seconds)
            experience.booked_until += seconds

    def step_done(self, step: int, seconds: float | None, now: float) -> None:
        """`seconds` is None for an attempt's first step."""
        experience = self._experience
        experience.progressed_at = now
        if step > self._highest_step:
            self.pass_time(now)
            experience.useful_seconds += now - experience.booked_until
            self._highest_step, experience.booked_until, self._cause = step, now, None
        else:
            experience.repeated_steps += 1
        if seconds is not None:
            self._steps.append(seconds)
            experience.usual_step = median(self._steps)

    def spent_on_saving(self, seconds: float) -> None:
        if not self._cause:
            seconds = min(seconds, self._experience.useful_seconds)
            self._experience.useful_seconds -= seconds
            self._lose("saving", seconds)

    def _lose(self, cause: Loss, seconds: float) -> None:
        experience = self._experience
        experience.lost_seconds[cause] = experience.lost_seconds.get(cause, 0.0) + seconds
        if cause in FAULTS:
            experience.recovery_seconds = (experience.recovery_seconds or 0.0) + seconds
