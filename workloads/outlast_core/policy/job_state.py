"""The parts of a job's policy, and the few moves that they all need."""

from collections.abc import Callable
from typing import NamedTuple

from outlast_core.planning.devices import Device
from outlast_core.planning.planner import Plan
from outlast_core.policy.actions import Abort, Announce, Outbox
from outlast_core.policy.intervals import Intervals
from outlast_core.policy.keeper import Keeper
from outlast_core.policy.layouts import Layouts
from outlast_core.policy.pace import Pace
from outlast_core.policy.past import Past
from outlast_core.policy.roster import Roster
from outlast_core.policy.running import Running
from outlast_core.policy.staffing import Staffing
from outlast_core.policy.timesheet import Fault, Timesheet
from outlast_core.policy.transports import Transports

_LAST_SAVE_SECONDS = 600.0


class Verdict(NamedTuple):
    reason: str
    message: str
    deadline: float
    suspect: str


class JobState:
    def __init__(
        self,
        *,
        steps: int,
        count: int,
        minimum: int,
        workers: int,
        max_interval: float,
        plan: Callable[[int, Device], Plan],
        past: Past,
        now: float,
    ) -> None:
        self.steps, self.workers, self.past, self.now = steps, workers, past, now
        self.experience = past.experience
        self.outbox = Outbox("Recovering" if past.checkpoints else "Pending")
        self.roster = Roster(count, minimum, self.outbox)
        self.staffing = Staffing(self.roster, Layouts(plan))
        self.timesheet = Timesheet(past.experience, past.highest_step, now, past.nodes_since)
        self.intervals = Intervals(past.experience, max_interval)
        self.keeper = Keeper(past, self.roster, self.intervals, self.timesheet, self.outbox)
        self.pace = Pace()
        self.transports = Transports(self.outbox)
        self.attempt = past.last_attempt
        self.running: Running | None = None
        self.latest: Running | None = None
        """The last attempt that trained, or still does."""
        self.verdict: Verdict | None = None
        if past.epoch > 1:
            self._announce_succession()

    def _announce_succession(self) -> None:
        """The report follows these, so that it agrees with the metrics."""
        if self.timesheet.head_died:
            self.outbox.warn("HeadLost", "the head before this one died at work")
        if self.timesheet.held:
            self.outbox.add(Announce("HeadReplaced", "the job held its nodes meanwhile"))
        else:
            self.outbox.add(Announce("HeadResumed", "the time since the last head is not counted"))

    def end_attempt(self, stack_of: int | None = None) -> None:
        if self.running:
            self.outbox.add(Abort(self.running.launch.nodes, stack_of))
            self.running = None

    def recover(
        self,
        cause: Fault,
        reason: str,
        message: str,
        machine: str = "",
        stack_of: int | None = None,
    ) -> None:
        # What goes wrong before the next step is part of the same failure.
        if self.running and self.running.stepped_at is not None:
            self.experience.failures += 1
        self.end_attempt(stack_of)
        self.timesheet.failed(cause, self.now, machine)
        self.outbox.show("Recovering", reason, message)
        self.outbox.warn(reason, message, machine)

    def fail(
        self, reason: str, message: str, machine: str = "", fault: Fault | None = None
    ) -> None:
        """Takes effect once the newest snapshot is stored, or has had its time for that."""
        self.end_attempt()
        if fault:
            self.timesheet.failed(fault, self.now, machine)
        deadline = self.now + _LAST_SAVE_SECONDS
        self.verdict = self.verdict or Verdict(reason, message, deadline, machine)
