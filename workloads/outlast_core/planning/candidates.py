"""The layouts that a job's shape and pins allow, whether or not they fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from outlast_api.job import MAX_INTERLEAVE, JobSpec, ParallelismSpec, Recompute, ZeroStage
from outlast_core.planning.layout import Layout
from outlast_core.planning.workload import Workload

# Larger micro-batches leave a CPU's cache, and gain nothing more on a GPU.
_CPU_MICRO_BATCH_TOKENS = 4096
_GPU_MICRO_BATCH_TOKENS = 65_536
_MOST_PLANNED_STAGES = 64
# Both from the fastest to the leanest.
_RECOMPUTES: tuple[Recompute, ...] = get_args(Recompute)
_ZERO_STAGES: tuple[ZeroStage, ...] = get_args(ZeroStage)


@dataclass(frozen=True)
class Candidates:
    work: Workload
    pins: ParallelismSpec
    tp_divides: int

    def splits(self, workers: int) -> Iterator[Layout]:
        """For each TP and PP degree, a layout on as many of `workers` as it can use."""
        inside_node = math.gcd(self.tp_divides, self.work.workers_per_node)
        tps = [tp for tp in range(1, inside_node + 1) if inside_node % tp == 0]
        for stages in self._pipelines:
            chunks = (self.pins.interleave or 1) if len(stages) > 1 else 1
            for tp in [self.pins.tp] if self.pins.tp else tps:
                if replicas := workers // (tp * len(stages)):
                    dp = min(replicas, self.work.global_batch_size)
                    yield Layout(
                        dp=dp, tp=tp, stage_layers=stages, micro_batch_size=1, interleave=chunks
                    )

    def leanest(self, split: Layout) -> list[Layout]:
        """One of these needs the least memory of all the layouts of `split`."""
        sizes, zeros = [self.pins.micro_batch_size or 1], self._zeros(split)
        if zeros == (1,) and split.dp > 1 and split.pp == 1 and not self.work.device.is_cpu:
            # In a step of one micro-batch, even ZeRO-1 never holds all the gradients whole.
            sizes.append(self._micro_batch_sizes(split)[-1])
        lean = split.model_copy(update={"recompute": self._recomputes[-1]})
        return [
            lean.model_copy(update={"micro_batch_size": size, "zero": zero})
            for zero in zeros[::-1]
            for size in sizes
        ]

    def fastest(self, split: Layout) -> Iterator[Layout]:
        """`split` with each micro-batch size, and nothing done to save memory."""
        fast = {"recompute": self._recomputes[0], "zero": self._zeros(split)[0]}
        for size in self._micro_batch_sizes(split):
            yield split.model_copy(update=fast | {"micro_batch_size": size})

    def interleaved(self, layout: Layout) -> Iterator[Layout]:
        """`layout`, and more finely interleaved where that is left to the planner."""
        yield layout
        if layout.pp == 1 or self.pins.interleave or self.work.device.is_cpu:
            return
        for chunks in range(2, min(MAX_INTERLEAVE, *layout.stage_layers) + 1):
            yield layout.model_copy(update={"interleave": chunks})

    def leaner(self, layout: Layout) -> Iterator[Layout]:
        """One step slower. From `fastest` on, each recompute and ZeRO stage is reached once."""
        recomputes, zeros = self._recomputes, self._zeros(layout)
        if layout.zero == zeros[0] and layout.recompute != recomputes[-1]:
            more = recomputes[recomputes.index(layout.recompute) + 1]
            yield layout.model_copy(update={"recompute": more})
        if layout.zero != zeros[-1]:
            yield layout.model_copy(update={"zero": layout.zero + 1})

    @cached_property
    def _pipelines(self) -> list[tuple[int, ...]]:
        layers, chunks = self.work.model.layers, self.pins.interleave or 1
        planned = range(1, min(layers, _MOST_PLANNED_STAGES) + 1)
        depths = [self.pins.pp] if self.pins.pp else planned
        possible = (pp for pp in depths if pp == 1 or pp * chunks <= layers)
        return [split_layers(self.work, pp, fewest=chunks) for pp in possible]

    @property
    def _recomputes(self) -> tuple[Recompute, ...]:
        return (self.pins.recompute,) if self.pins.recompute else _RECOMPUTES

    def _zeros(self, split: Layout) -> tuple[ZeroStage, ...]:
        if split.dp == 1:
            return (1,)
        return (self.pins.zero,) if self.pins.zero else _ZERO_STAGES

    def _micro_batch_sizes(self, split: Layout) -> list[int]:
        if self.pins.micro_batch_size:
            return [self.pins.micro_batch_size]
        rows = self.work.rows(split.dp)
        tokens = _CPU_MICRO_BATCH_TOKENS if self.work.device.is_cpu else _GPU_MICRO_BATCH_TOKENS
        largest = max(1, tokens // self.work.sequence_length)
        fewest = max(split.pp, math.ceil(rows / largest))
        counts = {fewest + 1, fewest + 2, *(fewest << n for n in range(largest.bit_length() + 1))}
        # For a number of micro-batches, the smallest size that holds the rows is the leanest.
        return sorted({math.ceil(rows / count) for count in counts})


def candidates_of(spec: JobSpec, work: Workload) -> Candidates:
    tp_divides = math.gcd(*spec.sizes_split_by_tp(work.model).values())
    return Candidates(work, spec.parallelism, tp_divides)


def split_layers(work: Workload, pp: int, fewest: int = 1) -> tuple[int, ...]:
    """Layers for each stage, so that the slowest, with the head counted, is as fast as can be."""
    layers, head = work.model.layers, work.head_flops / work.layer_flops
    if pp == 1:
        return (layers,)

    def with_last(last: int) -> tuple[int, ...]:
        last = min(max(last, fewest), layers - fewest * (pp - 1))
        each, extra = divmod(layers - last, pp - 1)
        # Later stages take the extra layers, since they hold fewer micro-batches.
        return (each,) * (pp - 1 - extra) + (each + 1,) * extra + (last,)

    even = (layers + head) / pp - head
    splits = with_last(math.ceil(even)), with_last(math.floor(even))
    return min(splits, key=lambda split: max(*split, split[-1] + head))
