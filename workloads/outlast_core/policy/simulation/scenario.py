"""A job on a trace, and the one measure of waste that both arms are held to."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from outlast_api.job import JobSpec
from outlast_core.planning.devices import DEFAULT_GPU, Device, known_gpu
from outlast_core.planning.planner import Plan, plan_layout
from outlast_core.planning.resolve import estimate_batch_size, resolve_model
from outlast_core.policy.layouts import Layouts
from outlast_core.policy.simulation.costs import Costs
from outlast_core.policy.simulation.traces import Trace

# A master weight and two moments, in fp32.
_STATE_BYTES_PER_PARAMETER = 12


class Outcome(NamedTuple):
    """In node-seconds."""

    healthy: float
    wasted: float
    starts: int


class Job:
    def __init__(self, spec: JobSpec, device: Device | None = None) -> None:
        model = resolve_model(spec, 0)
        self.spec, self.device = spec, device or known_gpu(DEFAULT_GPU)
        self.state_bytes = _STATE_BYTES_PER_PARAMETER * model.parameters
        self.layouts = Layouts(partial(plan_layout, spec, model, estimate_batch_size(spec, model)))

    def plan(self, nodes: int) -> Plan | None:
        if nodes < self.spec.nodes.min:
            return None
        plan = self.layouts.plan(min(nodes, self.spec.nodes.count), self.device)
        return plan if isinstance(plan, Plan) else None


@dataclass(frozen=True)
class Scenario:
    job: Job
    trace: Trace
    costs: Costs = field(default_factory=Costs)

    def worth(self, steps: float, began: float, ended: float) -> float:
        """The node-seconds that the best layout for the healthy nodes would need for these steps.

        So a node that the planner cannot use is nobody's waste, and one left waiting is.
        """
        if not steps:
            return 0.0
        return steps * (self._worth_until(ended) - self._worth_until(began)) / (ended - began)

    def outcome(self, useful: float, starts: int) -> Outcome:
        healthy = sum(nodes * (end - start) for start, end, nodes in self._stretches)
        return Outcome(healthy, healthy - useful, starts)

    @cached_property
    def _stretches(self) -> list[tuple[float, float, int]]:
        """Machines beyond nodes.count are not the job's."""
        moments, count = [*self.trace.healthy(), (self.trace.seconds, 0)], self.job.spec.nodes.count
        return [(start, end, min(up, count)) for (start, up), (end, _) in pairwise(moments)]

    @cached_property
    def _worths(self) -> list[tuple[float, float, float]]:
        """For each stretch: its start, a step's worth in it, and that worth's integral so far."""
        plans = [(nodes, self.job.plan(nodes)) for *_, nodes in self._stretches]
        worths = [nodes * plan.step_seconds if plan else 0.0 for nodes, plan in plans]
        areas = (
            w * (end - start) for w, (start, end, _) in zip(worths, self._stretches, strict=True)
        )
        starts = (start for start, *_ in self._stretches)
        return list(zip(starts, worths, accumulate(areas, initial=0.0), strict=False))

    def _worth_until(self, time: float) -> float:
        index = bisect_right(self._worths, time, key=lambda row: row[0]) - 1
        start, worth, before = self._worths[index]
        return before + worth * (time - start)
