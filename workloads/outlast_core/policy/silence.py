"""Finds the nodes that have stopped sending heartbeats."""

from collections.abc import Collection

HEARTBEAT_SECONDS = 0.25
SHORTEST_SILENCE_SECONDS = 2.0
LONGEST_SILENCE_SECONDS = 10.0
LONGEST_TICK_SECONDS = 0.25
"""Time beyond this in which the supervisor itself stood still is held against no node."""
_GAP_MARGIN = 3
_GAP_HALF_LIFE_SECONDS = 60.0


class Silences:
    def __init__(self) -> None:
        self._heard_at: dict[str, float] = {}
        self._clock = self._longest_gap = 0.0

    @property
    def clock(self) -> float:
        return self._clock

    def heard(self, name: str) -> None:
        self._note_gap(self._clock - self._heard_at.get(name, self._clock))
        self._heard_at[name] = self._clock

    def all_heard(self, names: Collection[str], since: float) -> bool:
        return all(self._heard_at.get(name, since) >= since for name in names)

    def forget(self, name: str) -> None:
        self._heard_at.pop(name, None)

    def deadline(self, step_seconds: float) -> float:
        """Longer where heartbeats have been late, and where a false alarm would cost more."""
        learnt = max(_GAP_MARGIN * self._longest_gap, step_seconds / 2)
        return min(max(learnt, SHORTEST_SILENCE_SECONDS), LONGEST_SILENCE_SECONDS)

    def pass_time(self, seconds: float) -> None:
        # A supervisor that runs late is a sign of a machine or a cluster under load.
        self._longest_gap *= 0.5 ** (seconds / _GAP_HALF_LIFE_SECONDS)
        self._note_gap(seconds)
        self._clock += min(seconds, LONGEST_TICK_SECONDS)

    def overdue(self, waited_for: Collection[str], deadline: float) -> dict[str, float]:
        """`deadline` is for the nodes that training waits for. Others get the longest."""
        return {
            name: self._clock - at
            for name, at in self._heard_at.items()
            if self._clock - at > (deadline if name in waited_for else LONGEST_SILENCE_SECONDS)
        }

    def _note_gap(self, seconds: float) -> None:
        self._longest_gap = max(self._longest_gap, min(seconds, LONGEST_SILENCE_SECONDS))
