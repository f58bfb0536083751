"""Finds the rank that hangs or straggles, from the pulses of an attempt's ranks."""

import math
from statistics import median_low
from typing import NamedTuple

from outlast_api.schema import Record

PULSE_SECONDS = 1.0
SHORTEST_HANG_SECONDS = 15.0
_HANG_STEPS = 3
# Forming process groups shows no progress, and NCCL takes minutes over it on a large cluster.
_START_SECONDS = {"cpu": 60.0, "gpu": 600.0}
_FORK_SECONDS = 60.0
# A read gives up on a store well before this, unless it is stuck, as on a dead mount.
_LONGEST_EXCUSE_SECONDS = 900.0
_STALE_PULSE_SECONDS = 5.0
_WINDOW_SECONDS, _WINDOW_STEPS = 30.0, 10
# CPUs are often shared, and so vary more.
STRAGGLER_LIMITS = {"cpu": 2.0, "gpu": 1.25}
_WORTH_A_NODE = 1.1


class Pulse(Record):
    """A rank's `Vitals`, and whether it is inside a collective."""

    ticks: int
    excused: bool
    waiting: bool
    busy_seconds: float
    work: int
    reference_pairs: int = 0
    memory_bytes: int = 0


class RankPace(NamedTuple):
    step_seconds: float
    """In layers' forward passes."""
    slowdown: float
    """Its time for a token, over the median rank's."""


class _Window(NamedTuple):
    """How things stood at the end of the step with which it opened."""

    clock: float = 0.0
    steps: int = 0
    pulses: dict[int, Pulse] = {}


class Watch:
    """Its clock runs only while the supervisor does."""

    def __init__(self, ranks: int, nodes: int, on_cpu: bool) -> None:
        self._ranks, self._nodes, self._kind = ranks, nodes, "cpu" if on_cpu else "gpu"
        self._clock = self._moved_at = self._stepped_at = self._excused_at = 0.0
        self.steps = 0
        self.pulses: dict[int, Pulse] = {}
        self._heard_at: dict[int, float] = {}
        self._last_step = self._window = self._window_before = _Window()
        self._slow_before: dict[int, float] = {}

    @property
    def still_seconds(self) -> float:
        return self._clock - self._moved_at

    @property
    def seconds_since_step(self) -> float:
        return self._clock - self._stepped_at if self.steps else math.inf

    def pass_time(self, seconds: float) -> None:
        self._clock += seconds

    def step_done(self) -> None:
        self.steps += 1
        self._moved_at = self._stepped_at = self._clock
        self._last_step = _Window(self._clock, self.steps, dict(self.pulses))

    def pulse(self, rank: int, pulse: Pulse) -> None:
        before = self.pulses.get(rank)
        if not before or pulse.ticks != before.ticks:
            self._moved_at = self._clock
        if pulse.excused:
            self._excused_at = self._clock
        self.pulses[rank], self._heard_at[rank] = pulse, self._clock

    def hangs(self, longest_step: float, earlier_hangs: int) -> bool:
        """Each hang with no new step since doubles the patience, in case it was none."""
        all_started = len(self.pulses) == self._ranks
        starting = _START_SECONDS[self._kind] if all_started else _FORK_SECONDS
        limit = max(SHORTEST_HANG_SECONDS if self.steps else starting, _HANG_STEPS * longest_step)
        limit *= 2.0**earlier_hangs
        excused_until = min(self._excused_at, self._moved_at + _LONGEST_EXCUSE_SECONDS)
        return self._clock - max(self._moved_at, excused_until) > limit

    def suspects(self) -> list[int]:
        """The ranks that the others wait for."""
        fresh = self._clock - _STALE_PULSE_SECONDS
        mute = [r for r in range(self._ranks) if self._heard_at.get(r, -math.inf) < fresh]
        return mute or sorted(rank for rank, pulse in self.pulses.items() if not pulse.waiting)

    def straggler(self) -> tuple[int, float] | None:
        """A rank that was slow for two windows in a row, and its pace over the median."""
        window = self._window
        if window.pulses:
            due = self._last_step.clock - window.clock >= _WINDOW_SECONDS
            due &= self.steps - window.steps >= _WINDOW_STEPS
        else:
            due = len(self._last_step.pulses) == self._ranks
        if not due:
            return None
        self._window = self._last_step
        self._window_before = window if window.pulses else self._window
        earlier, slow = self._slow_before, self._slow(window)
        self._slow_before = slow
        twice = [(rank, factor) for rank, factor in slow.items() if rank in earlier]
        return max(twice, key=lambda item: item[1], default=None)

    def paces(self) -> dict[int, RankPace]:
        """Over the last whole window and the open one."""
        return self._paces(self._window_before)

    def _paces(self, since: _Window) -> dict[int, RankPace]:
        pulses = self._last_step.pulses
        spent = {
            rank: (pulses[rank].busy_seconds - before.busy_seconds, work)
            for rank, before in since.pulses.items()
            if (work := pulses[rank].work - before.work)
        }
        usual = median_low([seconds / work for seconds, work in spent.values()] or [0.0])
        if not (usual and (steps := self.steps - since.steps)):
            return {}
        return {
            rank: RankPace(seconds / steps, seconds / work / usual)
            for rank, (seconds, work) in spent.items()
        }

    def _slow(self, since: _Window) -> dict[int, float]:
        if self._nodes < 2:
            return {}
        # Going on without the node must be faster than waiting for it.
        limit = max(STRAGGLER_LIMITS[self._kind], _WORTH_A_NODE * self._nodes / (self._nodes - 1))
        paces = self._paces(since)
        return {rank: pace.slowdown for rank, pace in paces.items() if pace.slowdown > limit}
