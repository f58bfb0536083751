"""What `outlast plan` finds out about a job, under the keys of its JSON."""

from typing import Any

from outlast_api.job import JobSpec
from outlast_api.quantities import parse_seconds
from outlast_core.planning import host_memory
from outlast_core.planning.candidates import Candidates
from outlast_core.planning.estimate import Estimate
from outlast_core.planning.memory import fullest_stage, memory_by_part
from outlast_core.planning.planner import Plan, plan_of
from outlast_core.planning.reasons import why_chosen, why_not
from outlast_core.planning.search import ranked
from outlast_core.planning.step_time import step_time
from outlast_core.planning.workload import Workload

Figures = dict[str, Any]

_MOST_NODE_COUNTS = 128


def figures_of(
    spec: JobSpec, estimate: Estimate, candidates: Candidates, plans: list[Plan]
) -> Figures:
    """`plans` are the best few on spec.nodes.count, with the choice first."""
    work, chosen = candidates.work, plans[0]
    layout, model = chosen.layout, work.model
    hours = None
    if estimate.samples and not work.device.is_cpu:
        hours = estimate.samples / work.global_batch_size * chosen.step_seconds / 3600
    checkpoint = host_memory.STATE_BYTES_PER_PARAMETER * model.parameters
    stage = fullest_stage(work, layout)
    by_count = [_on_nodes(candidates, nodes) for nodes in _node_counts(spec)]
    return {
        "parameters": model.parameters,
        "steps": estimate.steps,
        "globalBatchSize": work.global_batch_size,
        "hasSmallerBatches": estimate.has_smaller_batches,
        "device": work.device.name,
        **_of_plan(chosen),
        "reasons": why_chosen(candidates, layout, [other.layout for other in plans[1:]]),
        "fullestStage": stage,
        "memoryGiBByPart": {k: _gib(v) for k, v in memory_by_part(work, layout, stage).items()},
        "stepSecondsByPart": {k: _round(v) for k, v in step_time(work, layout)._asdict().items()},
        "days": hours and _round(hours / 24),
        "gpuHours": hours and _round(hours * chosen.nodes * spec.nodes.gpus_per_node),
        "checkpointBytes": checkpoint,
        "checkpointBytesPerSecond": round(checkpoint / parse_seconds(spec.checkpoint.max_interval)),
        "hostMemory": None if work.device.is_cpu else _host_memory(spec, work, chosen, by_count),
        "alternatives": [
            _of_plan(other) | {"reason": why_not(work, other.layout, layout)} for other in plans[1:]
        ],
        "byNodeCount": [
            {"count": nodes, "fits": bool(plan), **(_of_plan(plan) if plan else {})}
            for nodes, plan in by_count
        ],
    }


def _of_plan(plan: Plan) -> Figures:
    layout = plan.layout
    return {
        "nodes": plan.nodes,
        "dp": layout.dp,
        "tp": layout.tp,
        "pp": layout.pp,
        "stageLayers": layout.stage_layers,
        "interleave": layout.interleave,
        "microBatchSize": layout.micro_batch_size,
        "recompute": layout.recompute,
        "zero": layout.zero,
        "memoryGiB": _gib(plan.memory_bytes),
        "stepSeconds": _round(plan.step_seconds),
        "mfu": _round(plan.mfu, digits=3),
    }


def _node_counts(spec: JobSpec) -> list[int]:
    """All from min to count, or evenly spaced ones if that would take minutes."""
    fewest, most = spec.nodes.min, spec.nodes.count
    stride = (most - fewest) // _MOST_NODE_COUNTS + 1
    return sorted({fewest, *range(most, fewest, -stride)})


def _on_nodes(candidates: Candidates, nodes: int) -> tuple[int, Plan | None]:
    layout = next(ranked(candidates, nodes), None)
    return nodes, plan_of(candidates.work, layout) if layout else None


def _host_memory(
    spec: JobSpec, work: Workload, chosen: Plan, by_count: list[tuple[int, Plan | None]]
) -> Figures:
    layouts = [plan.layout for _, plan in by_count if plan]
    most = max(host_memory.wanted_host_bytes(work, layout) for layout in layouts)
    pod = host_memory.pod_memory(spec.pods.worker)
    given = min(filter(None, pod), default=None)
    return {
        "shareGiB": _gib(host_memory.share_bytes(work, chosen.layout)),
        "wantedGiB": _gib(host_memory.wanted_host_bytes(work, chosen.layout)),
        "mostWantedGiB": _gib(most),
        "givenGiB": given and _gib(given),
    }


def _gib(size: float) -> float:
    return round(size / 2**30, 3)


def _round(value: float, digits: int = 4) -> float:
    return float(f"{value:.{digits}g}")
