"""The ranks of one simulated attempt: they form, load, step and take snapshots."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from outlast_core.attempt import Milestone, SnapshotPiece
from outlast_core.output.log import CheckpointId
from outlast_core.output.manifest import RankFile
from outlast_core.policy.coordinator import Coordinator
from outlast_core.policy.running import Running
from outlast_core.policy.simulation.clock import Clock
from outlast_core.policy.simulation.scenario import Scenario
from outlast_core.policy.spikes import Step

_SLOTS = 2
_FILE, _PATH = RankFile(size=0, checksum=""), Path()


class Progress(NamedTuple):
    step: int
    time: float
    useful: float
    """The worth of all the steps up to this one."""


class Ranks:
    def __init__(
        self,
        scenario: Scenario,
        clock: Clock,
        coordinator: Coordinator,
        running: Running,
        useful: float,
        on_step_end: Callable[[Ranks], None],
    ) -> None:
        self.running, launch = running, running.launch
        self.progress = Progress(launch.start.step if launch.start else 0, clock.now, useful)
        self.snapshots: dict[CheckpointId, Progress] = {}
        self.share = scenario.job.state_bytes / len(launch.nodes)
        self.save_wished, self.stop_wished, self.halted = True, False, False
        self.delay = scenario.costs.warm_up
        """What the next step takes beyond the planner's time."""
        self._scenario, self._clock, self._coordinator = scenario, clock, coordinator
        self._on_step_end = partial(on_step_end, self)
        self._after(scenario.costs.form_seconds(), self._formed)

    def end_step(self, steps: int = 1) -> None:
        """More than one are a leap over a quiet stretch."""
        now, before = self._clock.now, self.progress
        worth = self._scenario.worth(steps, before.time, now)
        self.progress = Progress(before.step + steps, now, before.useful + worth)
        self._coordinator.step_done(self.running, Step(self.progress.step, 1.0, 1.0))
        if self.stop_wished or self.will_save:
            self._take_snapshot()
        if not self.stop_wished:
            self._begin_step()

    @property
    def will_save(self) -> bool:
        return self.save_wished and len(self._coordinator.job.keeper.snapshots.known) < _SLOTS

    def _formed(self) -> None:
        self._reach("formed")
        sources, busiest = self.running.launch.sources, None
        if sources:
            busiest = max(Counter(sources).values()) * self._scenario.job.state_bytes / len(sources)
        seconds = self._scenario.costs.load_seconds(self.share, busiest)
        self._after(seconds if self.running.launch.start else 0.0, self._loaded)

    def _loaded(self) -> None:
        self._reach("loaded")
        self.progress = self.progress._replace(time=self._clock.now)
        self._begin_step()

    def _reach(self, milestone: Milestone) -> None:
        for _ in self.running.launch.nodes:
            self.running.reached(milestone, self._clock.now)

    def _begin_step(self) -> None:
        self._after(self.running.plan.step_seconds + self.delay, self._on_step_end)
        self.delay = 0.0

    def _take_snapshot(self) -> None:
        costs, job = self._scenario.costs, self._coordinator.job
        pause, host = (
            costs.snapshot_pause(self.share),
            costs.host_seconds(self.share, costs.checksum),
        )
        self.save_wished = False
        self.delay += pause + costs.host_drag * host
        self.snapshots[CheckpointId(job.past.epoch, job.attempt, self.progress.step)] = (
            self.progress
        )
        report = partial(self._report_pieces, self.progress.step, self.stop_wished, pause + host)
        self._after(costs.seal_seconds(self.share), report)

    def _report_pieces(self, step: int, last: bool, cost: float) -> None:
        for rank in range(len(self.running.launch.nodes)):
            piece = SnapshotPiece(
                step=step,
                total_tokens=0,
                rank=rank,
                path=_PATH,
                file=_FILE,
                tensors={},
                last=last,
                cost=cost,
            )
            self._coordinator.piece_ready(self.running, piece)

    def _after(self, seconds: float, work: Callable[[], None]) -> None:
        self._clock.after(seconds, lambda: None if self.halted else work())
