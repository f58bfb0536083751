"""The layouts that a job's shape and pins allow, whether or not they fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from outlast_api.job import ParallelismSpec, Recompute
from outlast_core.planning.layout import Layout
from outlast_core.planning.workload import Workload

# Larger micro-batches leave a CPU's cache, and gain nothing more on a GPU.
_CPU_MICRO_BATCH_TOKENS = 4096
_GPU_MICRO_BATCH_TOKENS = 65_536
_MOST_PLANNED_STAGES = 64


@dataclass(frozen=True)
class Candidates:
    work: Workload
    pins: ParallelismSpec
    tp_divides: int

    def leanest(self, workers: int) -> Iterator[Layout]:
        """For each TP and PP degree, the layout on `workers` that needs the least memory."""
        most_stages = min(self.work.model.layers, _MOST_PLANNED_STAGES)
        inside_node = math.gcd(self.tp_divides, self.work.workers_per_node)
        tps = [tp for tp in range(1, inside_node + 1) if inside_node % tp == 0]
        for pp in [self.pins.pp] if self.pins.pp else range(1, most_stages + 1):
            stage_layers = split_layers(self.work, pp)
            for tp in [self.pins.tp] if self.pins.tp else tps:
                if tp * pp <= workers:
                    yield Layout(
                        dp=min(workers // (tp * pp), self.work.global_batch_size),
                        tp=tp,
                        stage_layers=stage_layers,
                        micro_batch_size=self.pins.micro_batch_size or 1,
                        recompute=self.pins.recompute or "full",
                    )

    def variants(self, layout: Layout) -> Iterator[Layout]:
        """`layout` with each micro-batch size and kind of recompute that is worth a look."""
        recomputes = [self.pins.recompute] if self.pins.recompute else get_args(Recompute)
        for size in self._micro_batch_sizes(layout):
            for recompute in recomputes:
                yield layout.model_copy(update={"micro_batch_size": size, "recompute": recompute})

    def _micro_batch_sizes(self, layout: Layout) -> list[int]:
        if self.pins.micro_batch_size:
            return [self.pins.micro_batch_size]
        rows = self.work.rows(layout.dp)
        tokens = _CPU_MICRO_BATCH_TOKENS if self.work.device.is_cpu else _GPU_MICRO_BATCH_TOKENS
        largest = max(1, tokens // self.work.sequence_length)
        fewest = max(layout.pp, math.ceil(rows / largest))
        counts = {fewest + 1, fewest + 2, *(fewest << n for n in range(largest.bit_length() + 1))}
        # For a number of micro-batches, the smallest size that holds the rows pads the least.
        return sorted({math.ceil(rows / count) for count in counts})


def split_layers(work: Workload, pp: int) -> tuple[int, ...]:
    """Layers for each stage, so that the slowest, with the head counted, is as fast as can be."""
    layers, head = work.model.layers, work.head_flops / work.layer_flops
    if pp == 1:
        return (layers,)

    def with_last(last: int) -> tuple[int, ...]:
        last = min(max(last, 1), layers - (pp - 1))
        each, extra = divmod(layers - last, pp - 1)
        # Later stages take the extra layers, since they hold fewer micro-batches.
        return (each,) * (pp - 1 - extra) + (each + 1,) * extra + (last,)

    even = (layers + head) / pp - head
    splits = with_last(math.ceil(even)), with_last(math.floor(even))
    return min(splits, key=lambda split: max(*split, split[-1] + head))
