"""Why no layout fits, and what would."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from outlast_api.job import MAX_NODES, ParallelismSpec
from outlast_core.planning.candidates import Candidates
from outlast_core.planning.devices import GPU_NAMES, known_gpu
from outlast_core.planning.host_memory import least_host_bytes
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import USABLE_SHARE, fits, peak_bytes
from outlast_core.planning.search import can_fit


def refusal(candidates: Candidates, nodes: int) -> str:
    return f"{_shortage(candidates, nodes)}; {_remedy(candidates, nodes)}"


def _shortage(candidates: Candidates, nodes: int) -> str:
    work, pins, per_node = candidates.work, candidates.pins, candidates.work.workers_per_node
    splits = candidates.splits(nodes * per_node)
    leanest = [layout for split in splits for layout in candidates.leanest(split)]
    start = f"spec.nodes: no layout fits on {_nodes(nodes)}"
    if not leanest:
        needed, workers = (pins.tp or 1) * (pins.pp or 1), nodes * per_node
        return f"{start}: the layout needs {needed} or more workers, and they have {workers}"
    if snapshots := [least_host_bytes(work, layout) for layout in leanest if fits(work, layout)]:
        has = (work.device.host_memory_bytes or 0) * per_node
        return (
            f"{start}: snapshots need {min(snapshots) / 2**30:.1f} GiB of each node's memory, and "
            f"it has {has / 2**30:.1f} GiB (see the limits in spec.pods.worker)"
        )
    needs = min(peak_bytes(work, layout) for layout in leanest)
    usable = USABLE_SHARE * work.device.memory_bytes
    return (
        f"{start} of {per_node} x {work.device.name}: the leanest needs "
        f"{needs / 2**30:.1f} GiB for each worker, and {usable / 2**30:.1f} GiB is usable"
    )


def _remedy(candidates: Candidates, nodes: int) -> str:
    fewest = _fewest_nodes(candidates)
    remedies = [f"on {_nodes(fewest)}"] if fewest else []
    if gpu := next(_larger_gpus(candidates, nodes), None):
        remedies.append(f"on {_nodes(nodes)} of {gpu}")
    if culprits := list(_pins_in_the_way(candidates, nodes)):
        remedies.append(f"on {_nodes(nodes)} without {' or '.join(culprits)}")
    elif candidates.pins.model_dump(exclude_none=True):
        unpinned = _fewest_nodes(replace(candidates, pins=ParallelismSpec.model_construct()))
        if unpinned and unpinned < (fewest or math.inf):
            on = _nodes(max(unpinned, nodes))
            remedies.append(f"on {on} without the pins in spec.parallelism")
    if remedies:
        return f"it would fit {', or '.join(remedies)}"
    advice = "more nodes would not help, so use a smaller model or sequenceLength, or more memory"
    return f"{advice}, or set spec.nodes.gpusPerNode" if candidates.work.device.is_cpu else advice


def _larger_gpus(candidates: Candidates, nodes: int) -> Iterator[str]:
    work = candidates.work
    for gpu in map(known_gpu, () if work.device.is_cpu else GPU_NAMES):
        larger = work.device.model_copy(update={"memory_bytes": gpu.memory_bytes})
        with_it = replace(candidates, work=replace(work, device=larger))
        if gpu.memory_bytes > work.device.memory_bytes and _any_fits(with_it, nodes):
            yield gpu.name


def _pins_in_the_way(candidates: Candidates, nodes: int) -> Iterator[str]:
    """Those of which it is enough to drop one."""
    for name, field in ParallelismSpec.model_fields.items():
        without = replace(candidates, pins=candidates.pins.model_copy(update={name: None}))
        if getattr(candidates.pins, name) and _any_fits(without, nodes):
            yield f"spec.parallelism.{field.alias}"


def _any_fits(candidates: Candidates, nodes: int) -> bool:
    splits = candidates.splits(nodes * candidates.work.workers_per_node)
    return any(can_fit(candidates, split) for split in splits)


def _fewest_nodes(candidates: Candidates) -> int | None:
    per_node = candidates.work.workers_per_node

    def fewest_workers(widest: Layout) -> int:
        def fits_with(dp: int) -> bool:
            return can_fit(candidates, widest.model_copy(update={"dp": dp}))

        return bisect_left(range(widest.dp), True, lo=1, key=fits_with) * widest.tp * widest.pp

    fewest = MAX_NODES * per_node + 1
    for split in candidates.splits(MAX_NODES * per_node):
        # Only fewer workers than the best so far are of interest.
        dp = min(split.dp, (fewest - 1) // (split.tp * split.pp))
        if dp and can_fit(candidates, narrower := split.model_copy(update={"dp": dp})):
            fewest = fewest_workers(narrower)
    return math.ceil(fewest / per_node) if fewest <= MAX_NODES * per_node else None


def _nodes(count: int) -> str:
    return "1 node" if count == 1 else f"{count} nodes"
