"""Which nodes train, and when that should change."""

from bisect import bisect_left
from typing import NamedTuple

from outlast_core.planning.devices import Device
from outlast_core.planning.planner import NothingFitsError, Plan
from outlast_core.policy.actions import Task
from outlast_core.policy.layouts import Layouts
from outlast_core.policy.roster import Roster
from outlast_core.policy.running import Running
from outlast_core.policy.seating import Seating


class Team(NamedTuple):
    nodes: tuple[str, ...]
    plan: Plan
    device: Device


class Staffing:
    def __init__(self, roster: Roster, layouts: Layouts) -> None:
        self.layouts = layouts
        self._roster = roster
        self._seated_blind = False
        """The ranks were put in order before every node's place was known."""

    def team(self, task: Task, before: tuple[str, ...], now: float) -> Team | None:
        """Does without the nodes that have just failed, if it can."""
        roster = self._roster
        for names in roster.usable(trusted_at=now), roster.usable():
            if plan := self._plan_for(names, task):
                return Team(self._seat(names, before, plan), plan, roster.smallest_device(names))
        return None

    def can_do_without(self, machine: str) -> bool:
        roster = self._roster
        others = [name for name in roster.usable() if roster.nodes[name].machine != machine]
        return self._plan_for(others, "train") is not None

    def shortage(self, task: Task) -> str | NothingFitsError:
        """What the job waits for, or why waiting would not help."""
        roster, usable = self._roster, self._roster.usable()
        waiting = f"{min(len(usable), roster.count)} of {roster.count} nodes are ready"
        if len(usable) < self._fewest(task):
            return f"{waiting}, and at least {self._fewest(task)} must be"
        if self._plan_for(usable, task):
            return waiting
        with_all = self.layouts.plan(roster.count, roster.smallest_device(usable))
        if isinstance(with_all, NothingFitsError):
            return with_all
        return f"{waiting}, too few for this model and layout"

    def nodes_needed(self, task: Task) -> int | None:
        """The fewest on which a layout fits, if they are like the nodes at hand or the last one."""
        roster, usable = self._roster, self._roster.usable()
        if not (device := roster.smallest_device(usable) if usable else roster.last_device):
            return None

        def fits(nodes: int) -> bool:
            return isinstance(self.layouts.plan(nodes, device), Plan)

        if fits(fewest := self._fewest(task)):
            return fewest
        needed = bisect_left(range(roster.count + 1), True, lo=fewest + 1, key=fits)
        return needed if needed <= roster.count else None

    def planned_change(
        self, running: Running, now: float, may_grow: bool
    ) -> tuple[str, str] | None:
        roster, nodes = self._roster, running.launch.nodes
        if going := [name for name in nodes if not roster.stays(name)]:
            return "Shrinking", f"saving before {', '.join(going)} leaves"
        if running.launch.task != "train":
            return None
        if len(nodes) > roster.count:
            return "Shrinking", f"going from {len(nodes)} to {roster.count} nodes"
        if may_grow and len(nodes) < roster.count and roster.gathered(now, expect_all=False):
            plan = self._plan_for(roster.usable(trusted_at=now), "train")
            if plan and plan.nodes > len(nodes):
                return "Growing", f"going from {len(nodes)} to {plan.nodes} nodes"
        if may_grow and self._seated_blind and roster.all_placed(nodes):
            if self._seating([*nodes], running.plan).arrange(nodes) != nodes:
                return "Regrouping", "ordering the ranks by zone and rack"
            self._seated_blind = False
        return None

    def _fewest(self, task: Task) -> int:
        return self._roster.minimum if task == "train" else 1

    def _plan_for(self, names: list[str], task: Task) -> Plan | None:
        if len(names) < self._fewest(task):
            return None
        device = self._roster.smallest_device(names)
        plan = self.layouts.plan(min(len(names), self._roster.count), device)
        return plan if isinstance(plan, Plan) else None

    def _seat(self, names: list[str], before: tuple[str, ...], plan: Plan) -> tuple[str, ...]:
        seating = self._seating(names, plan)
        if plan.nodes == len(before):
            nodes = seating.refill(before)
            if not (self._seated_blind and self._roster.all_placed(nodes)):
                return nodes
        nodes = seating.arrange(before)
        self._seated_blind = not self._roster.all_placed(nodes)
        return nodes

    def _seating(self, names: list[str], plan: Plan) -> Seating:
        return Seating(self._roster.places(names), plan.nodes, plan.layout.pp)
