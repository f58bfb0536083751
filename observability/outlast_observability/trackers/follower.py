"""Keeps one tracker up to date, from a thread that nothing waits for."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from outlast_api.report import Phase
from outlast_observability.trackers.points import Point, Points, Position

_LONGEST_PAUSE_SECONDS = 300.0
_WARNING_SECONDS = 3600.0


class Tracker(Protocol):
    """Any call but `close` may block or raise."""

    def open(self) -> Position:
        """Returns the last step that the tracker really holds."""

    def send(self, points: Sequence[Point]) -> None:
        """Also called with none, to learn of a failure."""

    def finish(self, phase: Phase) -> None:
        """The job's head has ended so, and is about to exit."""

    def close(self) -> None:
        """`open` may follow."""


class Follower(threading.Thread):
    """After a failure it asks the tracker where it stands, so it has nothing to buffer."""

    def __init__(
        self, tracker: Tracker, points: Points, seconds: float, warn: Callable[[str], None]
    ) -> None:
        super().__init__(daemon=True)
        self._tracker, self._points, self._seconds, self._warn = tracker, points, seconds, warn
        self._ending = threading.Event()
        self._phase: Phase = "Running"
        self._abandoned = False
        self._warned = -math.inf
        self.down = False
        """Whether the tracker has failed, and not answered since."""

    def end(self, phase: Phase) -> None:
        """The thread sends what the history holds by now, and ends."""
        self._phase = phase
        self._ending.set()

    def abandon(self) -> None:
        """The thread ends, and tells the tracker nothing more."""
        self._abandoned = True
        self._ending.set()

    def complain(self, why: str) -> None:
        if time.monotonic() - self._warned >= _WARNING_SECONDS:
            self._warned = time.monotonic()
            self._warn(why)

    def run(self) -> None:
        pause = self._seconds
        while not self._abandoned:
            last_try, began = self._ending.is_set(), time.monotonic()
            try:
                return self._follow()
            except Exception as error:
                self.down = True
                self.complain(str(error) or type(error).__name__)
            finally:
                self._tracker.close()
            if last_try:
                return None
            if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
                pause = self._seconds
            self._ending.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return None

    def _follow(self) -> None:
        done = self._tracker.open()
        self.down = False
        while True:
            ending = self._ending.is_set()
            for points in self._points.after(done):
                if self._abandoned:
                    break
                self._tracker.send(points)
                done = points[-1].position
            if self._abandoned:
                return None
            if ending:
                return self._tracker.finish(self._phase)
            if not self._ending.wait(self._seconds):
                self._tracker.send([])
