"""Finds the best layouts that fit, and looks at few of the others."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, groupby
from typing import Literal

from outlast_core.planning.candidates import Candidates
from outlast_core.planning.host_memory import fits_host
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import fits
from outlast_core.planning.step_time import (
    least_seconds_interleaved,
    least_seconds_of_split,
    step_seconds,
)
from outlast_core.planning.workload import Workload

# A layout in the queue stands for all of its split, for all its interleaves, or for itself.
type _Entry = Literal["split", "plain", "final"]
_LEAST_SECONDS = {
    "split": least_seconds_of_split,
    "plain": least_seconds_interleaved,
    "final": step_seconds,
}
# A layout that leaves more than one node idle must be this much faster than one that does not.
_WORTH_IDLE_NODES = 1.1


def ranked(candidates: Candidates, nodes: int) -> Iterator[Layout]:
    """The best layout of each TP and PP degree that fits on `nodes`, the very best first."""
    work, pins = candidates.work, candidates.pins
    splits = list(candidates.splits(nodes * work.workers_per_node))
    if not work.device.is_cpu:
        yield from _fastest_first(candidates, splits, nodes)
        return
    # CPUs and their networks vary too much to time: use every worker, as replicas if possible,
    # and shard more than the optimizer's state only if nothing else fits.
    plain = replace(candidates, pins=pins.model_copy(update={"zero": pins.zero or 1}))
    allowed = plain if any(can_fit(plain, split) for split in splits) else candidates
    for _, equals in groupby(sorted(splits, key=_width, reverse=True), _width):
        yield from _fastest_first(allowed, equals, nodes)


def can_fit(candidates: Candidates, split: Layout) -> bool:
    work = candidates.work
    return fits_host(work, split) and any(fits(work, lean) for lean in candidates.leanest(split))


def idle_factor(work: Workload, layout: Layout, nodes: int) -> float:
    """By which a layout's time is multiplied when it is ranked."""
    return _WORTH_IDLE_NODES if nodes - work.nodes(layout) > 1 else 1


def _width(split: Layout) -> tuple[int, int]:
    return split.world_size, split.dp


def _fastest_first(
    candidates: Candidates, splits: Iterable[Layout], nodes: int
) -> Iterator[Layout]:
    """Nothing that an entry of the queue leads to is faster than it, so the first to fit wins."""
    work, order = candidates.work, count()
    queue: list[tuple[float, int, _Entry, Layout]] = []
    settled = set()

    def add(entry: _Entry, layouts: Iterable[Layout]) -> None:
        for each in layouts:
            cost = _LEAST_SECONDS[entry](work, each) * idle_factor(work, each, nodes)
            heapq.heappush(queue, (cost, next(order), entry, each))

    add("split", splits)
    while queue:
        _, _, entry, layout = heapq.heappop(queue)
        if (layout.tp, layout.pp) in settled:
            continue
        if entry == "split":
            add("plain", candidates.fastest(layout) if can_fit(candidates, layout) else ())
        elif not fits(work, layout):
            # Interleaving saves no memory, so a plain layout fails for all that it stands for.
            add(entry, candidates.leaner(layout))
        elif entry == "plain":
            add("final", candidates.interleaved(layout))
        else:
            settled.add((layout.tp, layout.pp))
            yield layout
