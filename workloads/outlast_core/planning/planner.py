"""Chooses a layout for the nodes at hand. It changes a job's speed, never its result."""

import math
from bisect import bisect_left
from dataclasses import replace

from outlast_api.architecture import Architecture
from outlast_api.errors import InputError
from outlast_api.job import MAX_NODES, JobSpec, ParallelismSpec
from outlast_api.schema import Record
from outlast_core.planning.candidates import Candidates
from outlast_core.planning.devices import Device
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import USABLE_SHARE, fits, peak_bytes
from outlast_core.planning.resolve import mean_sample_tokens
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.planning.step_time import least_seconds, step_seconds
from outlast_core.planning.workload import Workload

_CONVERSATIONS = {"pretrain": 0, "sft": 1, "dpo": 2}


class NothingFitsError(InputError):
    """No layout fits on these nodes. The message says what would."""


class Plan(Record):
    layout: Layout
    nodes: int
    """The nodes that hold a worker of the layout."""
    memory_bytes: int
    """The peak of the fullest worker."""
    step_seconds: float
    mfu: float
    """The model's FLOPs as a share of the peak of every device on those nodes."""


def plan_layout(
    spec: JobSpec,
    model: Architecture,
    global_batch_size: int,
    nodes: int,
    device: Device,
    sample_tokens: float | None = None,
) -> Plan:
    """The best layout on at most `nodes` nodes, whatever spec.nodes.count and min say.

    `sample_tokens` is the mean size of a conversation or pair. Default: the largest.
    """
    per_node, conversations = spec.nodes.workers, _CONVERSATIONS[spec.objective]
    work = Workload(
        model=model,
        sequence_length=spec.data.sequence_length,
        global_batch_size=global_batch_size,
        precision=spec.training.precision,
        device=device,
        workers_per_node=per_node,
        mask_between_documents=spec.data.mask_between_documents or conversations > 0,
        conversations=conversations,
        sample_tokens=sample_tokens,
    )
    candidates = Candidates(
        work, spec.parallelism, math.gcd(*spec.sizes_split_by_tp(model).values())
    )
    layout = _best(candidates, nodes)
    if layout is None:
        raise NothingFitsError(f"{_shortage(candidates, nodes)}; {_remedy(candidates, nodes)}")
    used, seconds = math.ceil(layout.world_size / per_node), step_seconds(work, layout)
    return Plan(
        layout=layout,
        nodes=used,
        memory_bytes=peak_bytes(work, layout),
        step_seconds=seconds,
        mfu=work.model_flops / (seconds * used * per_node * work.peak_flops),
    )


def plan_job(spec: JobSpec, job: ResolvedJob, nodes: int, device: Device) -> Plan:
    """`plan_layout` for a job whose data is prepared."""
    sample_tokens = None if job.objective == "pretrain" else float(mean_sample_tokens(job.data))
    return plan_layout(
        spec, job.model, job.training.global_batch_size, nodes, device, sample_tokens
    )


def _best(candidates: Candidates, nodes: int) -> Layout | None:
    work = candidates.work
    splits = [
        lean for lean in candidates.leanest(nodes * work.workers_per_node) if fits(work, lean)
    ]
    if work.device.is_cpu and splits:
        # CPUs and their networks vary too much to time: use every worker, as replicas if possible.
        widest = max((split.world_size, split.dp) for split in splits)
        splits = [split for split in splits if (split.world_size, split.dp) == widest]
    best, best_seconds = None, math.inf
    for split in sorted(splits, key=lambda split: least_seconds(work, split)):
        if least_seconds(work, split) >= best_seconds:
            break
        for layout in candidates.variants(split):
            seconds = step_seconds(work, layout)
            if seconds < best_seconds and fits(work, layout):
                best, best_seconds = layout, seconds
    return best


def _shortage(candidates: Candidates, nodes: int) -> str:
    work, pins = candidates.work, candidates.pins
    workers = nodes * work.workers_per_node
    needs = [peak_bytes(work, layout) for layout in candidates.leanest(workers)]
    start = f"spec.nodes: no layout fits on {_nodes(nodes)}"
    if not needs:
        needed = (pins.tp or 1) * (pins.pp or 1)
        return f"{start}: the layout needs {needed} or more workers, and they have {workers}"
    usable = USABLE_SHARE * work.device.memory_bytes
    return (
        f"{start} of {work.workers_per_node} x {work.device.name}: the leanest needs "
        f"{min(needs) / 2**30:.1f} GiB for each worker, and {usable / 2**30:.1f} GiB is usable"
    )


def _remedy(candidates: Candidates, nodes: int) -> str:
    fewest = _fewest_nodes(candidates)
    remedies = [f"on {_nodes(fewest)}"] if fewest else []
    unpinned = _fewest_nodes(replace(candidates, pins=ParallelismSpec.model_construct()))
    if unpinned and unpinned < (fewest or math.inf):
        remedies.append(f"on {_nodes(max(unpinned, nodes))} without the pins in spec.parallelism")
    if remedies:
        return f"it would fit {', or '.join(remedies)}"
    advice = "more nodes would not help, so use a smaller model or sequenceLength, or more memory"
    return f"{advice}, or set spec.nodes.gpusPerNode" if candidates.work.device.is_cpu else advice


def _fewest_nodes(candidates: Candidates) -> int | None:
    work = candidates.work

    def fewest_workers(widest: Layout) -> int:
        def fits_with(dp: int) -> bool:
            return fits(work, widest.model_copy(update={"dp": dp}))

        return bisect_left(range(widest.dp), True, lo=1, key=fits_with) * widest.tp * widest.pp

    fewest = math.inf
    for layout in candidates.leanest(MAX_NODES * work.workers_per_node):
        if layout.tp * layout.pp < fewest and fits(work, layout):
            fewest = min(fewest, fewest_workers(layout))
    return math.ceil(fewest / work.workers_per_node) if fewest < math.inf else None


def _nodes(count: int) -> str:
    return "1 node" if count == 1 else f"{count} nodes"
