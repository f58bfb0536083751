"""Frees the workers of a job that has too few to train, and asks for them again from time to time.

Only pods can ask the scheduler or an autoscaler for nodes, so each try holds what it gets briefly.
"""

from datetime import timedelta

from outlast_api.job import NodesSpec
from outlast_api.status import JobStatus, Shortage
from outlast_operator.observation import Cause, Observation, Pod, all_stuck

# How long to hold nodes after a pod last got one or started, and at the very most.
SETTLING_TIME = timedelta(minutes=3)
LONGEST_TRY = timedelta(minutes=15)
PAUSES = [timedelta(minutes=minutes) for minutes in (5, 10, 20, 30)]


def follow(
    status: JobStatus, seen: Observation, nodes: NodesSpec, workers: list[Pod]
) -> Shortage | None:
    """None for a job that is not short of nodes."""
    shortage, report = status.ledger.shortage, seen.report
    if report and (report.nodes or report.phase == "Running"):
        return None
    if shortage and shortage.retry_time:
        news = (
            _usable_nodes(status, seen, nodes) > shortage.usable_nodes
            or status.observed_generation != shortage.generation
        )
        due = seen.now >= shortage.retry_time
        return Shortage(rounds=shortage.rounds) if news or due else shortage
    # The supervisor knows nothing of workers that cannot start.
    stuck = all_stuck(workers, SETTLING_TIME, seen.now)
    if not (report and (report.nodes_unneeded or shortage or stuck)):
        return shortage
    shortage = shortage or Shortage()
    placed = [pod for pod in workers if pod.machine]
    # After the first round nothing has been trained, so the state is still stored.
    unneeded = report.nodes_unneeded or (shortage.rounds and report.reason == "WaitingForNodes")
    if not (placed and (unneeded or stuck)):
        return Shortage(rounds=shortage.rounds)
    just_enough = shortage.placed < nodes.min <= len(placed)
    since = seen.now if just_enough else shortage.holding_since or seen.now
    most = max(shortage.placed, len(placed))
    settling = any(seen.now < pod.changed + SETTLING_TIME for pod in placed)
    starting = len(placed) >= nodes.min and any(pod.name not in report.connected for pod in placed)
    if (settling or starting) and seen.now < since + LONGEST_TRY:
        return Shortage(rounds=shortage.rounds, holding_since=since, placed=most)
    return Shortage(
        rounds=shortage.rounds + 1,
        retry_time=seen.now + PAUSES[min(shortage.rounds, len(PAUSES) - 1)],
        placed=len(placed),
        usable_nodes=_usable_nodes(status, seen, nodes),
        generation=status.observed_generation,
    )


def why_freed(shortage: Shortage | None, nodes: NodesSpec) -> Cause | None:
    """None unless the job is to have no workers now."""
    if not (shortage and shortage.retry_time):
        return None
    need = f"at least {nodes.min}" if shortage.placed < nodes.min else "more that work"
    return Cause(
        "NodesFreed",
        f"the job got {shortage.placed} of {nodes.count} nodes and needs {need}, so it freed them; "
        f"it asks again at {shortage.retry_time:%Y-%m-%dT%H:%M:%SZ}, or when a Node is added",
    )


def _usable_nodes(status: JobStatus, seen: Observation, nodes: NodesSpec) -> int:
    """An upper bound, which ignores other pods and the job's own selectors."""
    quarantined = {each.machine for each in status.quarantined}
    return sum(
        node.takes_pods and node.gpus >= nodes.gpus_per_node and name not in quarantined
        for name, node in seen.nodes.items()
    )
