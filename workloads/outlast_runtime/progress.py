"""How far a job has come, for its report and its metrics."""

import logging
import math
import time
from collections import deque
from collections.abc import Mapping

from outlast_api.report import Notice, RecordCounts
from outlast_api.training_spec import Objective
from outlast_core.attempt import StepResult
from outlast_core.output.log import CheckpointId
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.weights.config import length_warning
from outlast_observability.meter import StepMeter, source_names
from outlast_runtime.log_records import fields

_NOTICES_KEPT = 50
_FRAMES_ANNOUNCED = 3
_STORE_WARNING_SECONDS = 60.0
# These lines push the notices, which the report needs, out of the stored log.
_STEP_LOG_SECONDS = 60.0

log = logging.getLogger("outlast")


class Progress:
    def __init__(self) -> None:
        self.notices: deque[Notice] = deque(maxlen=_NOTICES_KEPT)
        self.steps: int | None = None
        self.meter = StepMeter()
        self.sources: list[str] = []
        self.objective: Objective = "pretrain"
        self.parameters: int | None = None
        self.records: RecordCounts | None = None
        self.checkpoint_step: int | None = None
        self.checkpoint_time: float | None = None
        """Of the newest checkpoint; until there is one, of the first step."""
        self._store_warned = self._step_logged = -math.inf

    @property
    def step(self) -> int:
        return self.meter.last.step if self.meter.last else self.checkpoint_step or 0

    def prepared(self, job: ResolvedJob) -> None:
        self.steps, self.parameters = job.training.steps, job.model.parameters
        self.objective, self.sources = job.objective, source_names(job.data)
        if warning := length_warning(job.model, job.data.longest):
            self.announce("SequencesTooLong", warning, warning=True)
        if reused := job.data.reused_tokens:
            self.announce("TokensReused", f"{reused:,} tokens were copied from an earlier job")
        if job.objective == "pretrain":
            return
        data = job.data
        self.records = RecordCounts(samples=data.samples, dropped=data.dropped, cut=data.cut)
        self.announce("DataPrepared", str(self.records), warning=bool(data.dropped or data.cut))

    def announce(self, reason: str, message: str, warning: bool = False, suspect: str = "") -> None:
        level = logging.WARNING if warning else logging.INFO
        log.log(level, message, extra=fields(reason=reason, suspect=suspect or None))
        number = self.notices[-1].number + 1 if self.notices else 1
        self.notices.append(Notice(number=number, reason=reason, message=message, warning=warning))

    def step_done(self, result: StepResult, attempt: int) -> None:
        self.meter.add(result, attempt)
        self.checkpoint_time = self.checkpoint_time or time.time()
        if time.monotonic() - self._step_logged >= _STEP_LOG_SECONDS:
            self._step_logged = time.monotonic()
            log.info("step %d of %s, loss %.4f", result.step, self.steps, result.loss)

    def checkpoints_changed(self, commit_times: Mapping[CheckpointId, float]) -> None:
        self.checkpoint_step = None
        if newest := max(commit_times, default=None):
            log.info("the newest checkpoint is of step %d", newest.step)
            self.checkpoint_step, self.checkpoint_time = newest.step, commit_times[newest]

    def stack_recorded(self, whose: str, text: str) -> None:
        log.warning("the stack of %s:\n%s", whose, text)
        # faulthandler writes the main thread last, with its innermost call first.
        frames = text.strip().rpartition("\n\n")[2].splitlines()[1 : 1 + _FRAMES_ANNOUNCED]
        if frames:
            self.announce("RankStack", f"{whose} stood at {'; '.join(map(str.strip, frames))}")

    def store_delayed(self, why: Exception | str) -> None:
        if time.monotonic() - self._store_warned >= _STORE_WARNING_SECONDS:
            self._store_warned = time.monotonic()
            self.announce("StoreUnavailable", f"{why}; trying again", warning=True)
