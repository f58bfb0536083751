"""All the trackers of one head."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from outlast_api.job import JobSpec
from outlast_api.report import Phase
from outlast_api.status import FINAL_PHASES
from outlast_core import storage
from outlast_core.attempt import StepResult
from outlast_core.output.log import RunLog
from outlast_observability.trackers.event_files import EventFiles
from outlast_observability.trackers.follower import Follower, Tracker
from outlast_observability.trackers.points import Points
from outlast_observability.trackers.wandb_link import WandbLink

LOCAL_SECONDS = 2.0
REMOTE_SECONDS = 15.0
# After a stop the next head sends the rest, and `outlast run` kills this one in five seconds.
STOP_SECONDS = 4.0
# No head follows a job that has succeeded or failed.
FINAL_SECONDS = 30.0
# Enough for a tracker that was down to show that it is back.
DOWN_SECONDS = 10.0

Announce = Callable[[str, str, bool], None]
"""Takes a reason, a message, and whether it is a warning."""


class JobTrackers:
    """Used from the head's event loop. Starts nothing before a step, so recovery is no slower."""

    def __init__(
        self, spec: JobSpec, log: RunLog, sources: Sequence[str], announce: Announce
    ) -> None:
        self._points = Points(log.output, log.epoch, log.job.training.steps, sources)
        self._announce = announce
        seconds = LOCAL_SECONDS if storage.is_local(log.output) else REMOTE_SECONDS
        self._followers = [
            Follower(tracker, self._points, seconds, partial(self._warn, name))
            for name, tracker in _trackers(spec, log)
        ]
        self._loop: asyncio.AbstractEventLoop | None = None

    def step_done(self, result: StepResult, attempt: int, more: Mapping[str, float | None]) -> None:
        """Call it before the history gets the step."""
        self._points.step_done(result, attempt, more)
        self._start()

    async def end(self, phase: Phase) -> None:
        """Call it once the history is stored."""
        for follower in self._followers:
            follower.end(phase)
        self._start()
        await asyncio.to_thread(
            self._wait, FINAL_SECONDS if phase in FINAL_PHASES else STOP_SECONDS
        )

    def abandon(self) -> None:
        """For a head that was superseded: the trackers are its successor's now."""
        for follower in self._followers:
            follower.abandon()

    def _start(self) -> None:
        if not self._loop:
            self._loop = asyncio.get_running_loop()
            for follower in self._followers:
                follower.start()

    def _wait(self, seconds: float) -> None:
        began = time.monotonic()
        for follower in self._followers:
            follower.join(began + min(seconds, DOWN_SECONDS) - time.monotonic())
            if not follower.down:
                follower.join(began + seconds - time.monotonic())
            if follower.is_alive():
                waited = time.monotonic() - began
                follower.complain(f"it had not taken the last steps after {waited:.0f} s")

    def _warn(self, name: str, why: str) -> None:
        message = f"{name} is behind the history: {why.rstrip('.')}. Training is not affected"
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._announce, "TrackerUnavailable", message, True)


def _trackers(spec: JobSpec, log: RunLog) -> Iterator[tuple[str, Tracker]]:
    yield "TensorBoard", EventFiles(log.output, log.epoch)
    if wandb := spec.tracking and spec.tracking.wandb:
        # With the path, so that a copy of an output does not write to the original's run.
        output = log.output.rstrip("/")
        run_id = hashlib.sha256(f"{output} {log.created_at}".encode()).hexdigest()[:16]
        config = log.job.model_dump(mode="json", include={"objective", "model", "training"})
        yield "W&B", WandbLink(wandb, run_id, output.rpartition("/")[2], config)
