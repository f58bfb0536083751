"""Times a device's work, and never waits for it."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from outlast_core.attempt import StepPhase


class _HostEvent:
    """A moment on a CPU, with the methods of a CUDA event."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: _HostEvent) -> float:
        return (end._seconds - self._seconds) * 1000


class Laps[Label]:
    """Stretches of a device's time. Each is known once the device has got to its end."""

    def __init__(self, device: torch.device) -> None:
        self._on_cpu = device.type == "cpu"
        self._running: deque[tuple[Label, Any, Any]] = deque()

    def now(self) -> Any:
        if self._on_cpu:
            return _HostEvent()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def add(self, label: Label, start: Any, end: Any) -> None:
        self._running.append((label, start, end))

    def take_finished(self) -> Iterator[tuple[Label, float]]:
        """Each with its seconds."""
        while self._running and self._running[0][2].query():
            label, start, end = self._running.popleft()
            yield label, start.elapsed_time(end) / 1000


class PhaseClock:
    """Leaves no gaps, so the time that a GPU idles counts for the phase that its host waits in."""

    def __init__(self, device: torch.device) -> None:
        self._laps = Laps[StepPhase](device)
        self._phase: StepPhase = "data"
        self._since = self._laps.now()

    def enter(self, phase: StepPhase) -> None:
        now = self._laps.now()
        self._laps.add(self._phase, self._since, now)
        self._phase, self._since = phase, now

    def take_seconds(self) -> dict[StepPhase, float]:
        """Of the phases that were left, and that the device has finished since the last call."""
        seconds: dict[StepPhase, float] = {}
        for phase, lap in self._laps.take_finished():
            seconds[phase] = seconds.get(phase, 0.0) + lap
        return seconds
