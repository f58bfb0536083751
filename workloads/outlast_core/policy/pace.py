"""How long the rest of a job will take."""

from outlast_core.planning.layout import Layout

# Enough to take in the pauses for snapshots and validation.
_MEMORY_STEPS = 200
# A step that waited for a store says little about those to come.
_LONGEST_FACTOR = 5.0


class Pace:
    """A running mean of the step time, which lasts through recoveries in one layout."""

    def __init__(self) -> None:
        self._layout: Layout | None = None
        self._seconds, self._measured, self._step = 0.0, 0, 0

    def step_done(self, step: int, seconds: float | None, layout: Layout) -> None:
        """`seconds` is None for an attempt's first step."""
        self._step = step
        if not seconds:
            return
        if layout != self._layout:
            self._layout, self._seconds, self._measured = layout, seconds, 0
        self._measured = min(self._measured + 1, _MEMORY_STEPS)
        seconds = min(seconds, _LONGEST_FACTOR * self._seconds)
        self._seconds += (seconds - self._seconds) / self._measured

    def seconds_until(self, last_step: int) -> float | None:
        return (last_step - self._step) * self._seconds if self._measured else None
