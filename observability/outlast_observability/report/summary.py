"""What the page says about one run."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from outlast_core.output.experience import Experience
from outlast_observability.report.clock import Clock, clock_of, stops_of
from outlast_observability.report.health import (
    Health,
    health_of,
    latest_rows,
    tokens_per_second,
)
from outlast_observability.report.interruptions import (
    Failure,
    Interruption,
    failures_of,
    interruptions_of,
)
from outlast_observability.report.notices import Notice
from outlast_observability.report.run import Run
from outlast_observability.report.words import amount, count, duration, number, percent

_KINDS = {"pretrain": "Pretraining", "sft": "SFT", "dpo": "DPO"}
_NONE = "—"


class Figure(NamedTuple):
    label: str
    value: str
    note: str = ""


class LayoutUse(NamedTuple):
    nodes: int
    layout: str
    steps: int
    seconds: float
    tokens_per_second: float | None


@dataclass(frozen=True)
class Summary:
    name: str
    run: Run
    now: float

    @cached_property
    def clock(self) -> Clock:
        return clock_of(self.run)

    @cached_property
    def interruptions(self) -> list[Interruption]:
        return interruptions_of(self.run, self.clock)

    @cached_property
    def failures(self) -> list[Failure]:
        return failures_of(self.run, self.interruptions)

    @cached_property
    def health(self) -> Health:
        return health_of(self.run, self.clock, self.interruptions, self.failures, self.now)

    @property
    def description(self) -> str:
        job = self.run.log.job
        parts = [_KINDS[job.objective], f"{amount(job.model.parameters)} parameters"]
        tokens = [
            f"{amount(total)} tokens trained" for total in self.run.steps["total_tokens"][-1:]
        ]
        return " · ".join(parts + tokens)

    @property
    def figures(self) -> list[Figure]:
        """Empty before the first step."""
        if not len(self.run.steps):
            return []
        makers = self._step, self._loss, self._speed, self._goodput, self._failures, self._saved
        return [make() for make in makers]

    @cached_property
    def machines(self) -> list[tuple[str, int]]:
        return Counter(each.machine for each in self.failures if each.machine).most_common()

    @cached_property
    def warnings(self) -> list[Notice]:
        """Those that the interruptions do not tell already."""
        told = {each.cause.notice for each in self.interruptions}
        warnings = (notice for notice in self.run.notices if notice.warning)
        return [each for each in warnings if each not in told and each.reason != "RolledBack"]

    @property
    def own_count(self) -> Experience | None:
        """Only where logs are lacking, since it says less than they do."""
        experience = self.run.experience
        unexplained = any(each.cause.kind == "unknown" for each in self.interruptions)
        return experience if unexplained and experience.useful_seconds else None

    @cached_property
    def layouts(self) -> list[LayoutUse]:
        """The most used first."""
        rows, uses = defaultdict(list), []
        for attempt in self.run.attempts:
            key = self.run.taken[["nodes", "dp", "tp", "pp"]][attempt.start].item()
            rows[key].append(np.arange(attempt.start, attempt.stop))
        for (nodes, dp, tp, pp), parts in rows.items():
            taken = np.concatenate(parts)
            speed = tokens_per_second(self.run, self.clock, taken)
            seconds = self.clock.work[taken].sum()
            uses.append(LayoutUse(nodes, f"DP {dp}, TP {tp}, PP {pp}", len(taken), seconds, speed))
        return sorted(uses, key=lambda use: -use.seconds)

    @property
    def _halted(self) -> bool:
        return not (self.health.training or self.run.log.finished)

    def _step(self) -> Figure:
        step, steps = self.run.steps["step"][-1], self.run.log.job.training.steps
        note = f"of {steps:,}"
        if self.health.training and (pace := self.clock.work[latest_rows(self.run)].mean()):
            note += f"; {duration(pace * (steps - step))} left"
        return Figure("Step", f"{step:,}", note)

    def _loss(self) -> Figure:
        steps = self.run.steps
        validated = steps["validation_loss"][~np.isnan(steps["validation_loss"])]
        note = f"validation {number(validated[-1])}" if len(validated) else ""
        return Figure("Loss", number(steps["loss"][-1]), note)

    def _speed(self) -> Figure:
        nodes = self.run.taken["nodes"]
        speed = tokens_per_second(self.run, self.clock, latest_rows(self.run))
        note = "when last seen, " * self._halted + count(nodes[-1], "node")
        note += f", down from {nodes.max()}" * int(nodes.max() > nodes[-1])
        return Figure("Tokens per second", amount(speed) if speed else _NONE, note)

    def _goodput(self) -> Figure:
        goodput, note = self.clock.goodput, f"of {duration(self.clock.counted)}"
        note += ", to the last step" * self._halted
        return Figure("Goodput", percent(goodput) if goodput else _NONE, note)

    def _failures(self) -> Figure:
        costly = [each for each in self.interruptions if each.cause.kind == "failure"]
        unknown = [each for each in self.interruptions if each.cause.kind == "unknown"]
        notes = [f"cost {self._cost(costly)}"] if costly else []
        if unknown:
            restarts = count(len(unknown), "unexplained restart")
            notes.append(f"{restarts} cost {self._cost(unknown)}")
        known = len(self.failures)
        value = f"{known:,}" if not unknown else f"≥ {known:,}" if known else "?"
        return Figure("Failures", value, "; ".join(notes))

    def _cost(self, interruptions: list[Interruption]) -> str:
        cost = sum(each.cost for each in interruptions)
        if (last := interruptions[-1]).down is None:
            ending = self.run.ending
            cost += max((ending.time if ending else self.now) - last.time, 0)
            stops = stops_of(self.run)
            cost -= sum(max(end - max(begin, last.time), 0) for begin, end in stops)
            return duration(max(cost, 0)) + " so far" * (not ending)
        return f"{duration(cost)} ({percent(cost / (self.clock.counted or 1))})"

    def _saved(self) -> Figure:
        checkpoints = self.run.log.checkpoints
        if not (newest := max(checkpoints, default=None)):
            return Figure("Checkpoint", "none")
        note = f"stored {duration(self.now - checkpoints[newest])} ago"
        return Figure("Checkpoint", f"{newest.step:,}", note)
