"""An elastic job with checkpoints at a fixed interval, which restarts at each change of nodes.

It uses the same planner. It saves in the background, and loses no work to a join or a notice.
"""

from outlast_core.planning.planner import Plan
from outlast_core.policy.seating import seat
from outlast_core.policy.simulation.scenario import Outcome, Scenario


def replay_baseline(scenario: Scenario) -> Outcome:
    usable: list[str] = []
    team: tuple[str, ...] = ()
    plan: Plan | None = None
    began = useful = 0.0
    starts = 0
    for time, events in scenario.trace.moments():
        for _, kind, machine in events:
            if kind == "up":
                usable.append(machine)
            elif machine in usable:
                usable.remove(machine)
        going = {event.kind for event in events if event.machine in team} - {"up"}
        best = scenario.job.plan(len(usable))
        if going or (best and best.nodes > len(team)):
            useful += _kept(scenario, plan, began, time, failed="down" in going)
            plan, team = best, seat(usable, team, best.nodes) if best else ()
            began, starts = time + scenario.costs.baseline_restart, starts + bool(best)
    useful += _kept(scenario, plan, began, scenario.trace.seconds, failed=False)
    return scenario.outcome(useful, starts)


def _kept(scenario: Scenario, plan: Plan | None, began: float, ended: float, failed: bool) -> float:
    if not plan or ended <= began:
        return 0.0
    costs, share = scenario.costs, scenario.job.state_bytes / plan.nodes
    steps = max(1, round(costs.baseline_interval / plan.step_seconds))
    period = steps * plan.step_seconds + costs.baseline_pause(share)
    periods = (ended - began) / period
    if failed:
        periods = max(0, (ended - began - share / costs.store - costs.commit) // period)
    return scenario.worth(periods * steps, began, began + periods * period)
