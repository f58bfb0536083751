"""Records a few steps of a running rank as a trace. Nothing here may fail the job."""

import logging
import tempfile
import threading
from collections import deque
from functools import partial
from pathlib import Path

from torch.profiler import profile, supported_activities

from outlast_core import storage
from outlast_core.attempt import Vitals
from outlast_train.engine.feed import patiently
from outlast_train.engine.vitals import excused

log = logging.getLogger("outlast")


class StepProfiler:
    """`tick` is called once a step, at the same point of it, in the thread that trains."""

    def __init__(self, vitals: Vitals) -> None:
        self._vitals = vitals
        self._wanted: deque[tuple[int, str]] = deque()
        self._recording: tuple[profile, str] | None = None
        self._steps_left = 0

    def want(self, steps: int, uri: str) -> None:
        """From any thread."""
        self._wanted.append((steps, uri))

    def tick(self) -> None:
        self._steps_left -= 1
        try:
            if self._recording and not self._steps_left:
                self._stop(*self._recording)
            elif self._wanted and not self._recording:
                self._start(*self._wanted.popleft())
        except Exception:
            log.exception("the profile failed")

    def _start(self, steps: int, uri: str) -> None:
        recorder = profile(activities=supported_activities(), record_shapes=True)
        with excused(self._vitals):
            recorder.start()
        self._recording, self._steps_left = (recorder, uri), steps

    def _stop(self, recorder: profile, uri: str) -> None:
        self._recording, folder = None, tempfile.TemporaryDirectory()
        path = Path(folder.name, "trace.json.gz")
        with excused(self._vitals):
            recorder.stop()
            recorder.export_chrome_trace(str(path))

        def store() -> None:
            with folder:
                patiently(partial(storage.upload, path, uri))

        threading.Thread(target=store, daemon=True).start()
