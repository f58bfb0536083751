"""A step of one worker of a stage."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from outlast_api.training_spec import Optimizer
from outlast_core.planning.layout import Layout
from outlast_core.planning.memory import fullest_count
from outlast_core.planning.schedule import most_in_flight
from outlast_core.planning.workload import Workload
from outlast_train.dry_run.allocations import counting_allocations
from outlast_train.dry_run.batches import heaviest_batches
from outlast_train.dry_run.pretence import DEVICE, fake_device, fake_world
from outlast_train.engine.norms import GradientNorms
from outlast_train.engine.optimizer import AdamW
from outlast_train.model.decoder import DTYPES, Objective
from outlast_train.objectives.dpo import dpo_loss
from outlast_train.objectives.pretrain import pretrain_loss
from outlast_train.objectives.sft import sft_loss
from outlast_train.parallel.pipeline import run_passes
from outlast_train.parallel.stage import build_stage

# By the conversations in a sample. No setting of a loss or of the optimizer changes a shape.
_OBJECTIVES: tuple[Objective, ...] = pretrain_loss, sft_loss, partial(dpo_loss, beta=1.0)
_MOST_PROCESSES = 16


class DryRun(NamedTuple):
    peak_bytes: int
    """Of tensors alone."""
    micro_batches: int


def dry_run(work: Workload, layout: Layout, stage: int, count: int | None = None) -> DryRun:
    """With `count` micro-batches; by default, just enough to reach the peak of a whole step."""
    count = count or enough_micro_batches(work, layout, stage)
    with (
        fake_device(on_gpu=not work.device.is_cpu),
        fake_world(layout, stage, DEVICE),
        counting_allocations() as allocations,
    ):
        take_step = prepare_step(work, layout, DEVICE)
        # Building starts from the whole model on the meta device, which costs a worker nothing.
        allocations.reset_peak()
        take_step(count)
    return DryRun(allocations.peak, count)


def dry_runs(work: Workload, layout: Layout, stages: Sequence[int]) -> list[DryRun]:
    """Side by side in new processes, which leaves this one's torch as it was."""
    processes = min(len(stages), os.process_cpu_count() or 1, _MOST_PROCESSES)
    # Autograd refuses to run in the fork of a process that has used it.
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(partial(dry_run, work, layout), stages))


def prepare_step(work: Workload, layout: Layout, device: torch.device) -> Callable[[int], None]:
    """Builds this rank's stage. The result trains it on so many of the heaviest micro-batches."""
    stage = build_stage(work.model, DTYPES[work.precision], layout, device)
    optimizer, norms = AdamW(stage.masters.weights, Optimizer()), GradientNorms(stage)

    def take_step(count: int) -> None:
        for batch in heaviest_batches(work, layout, device):
            stage.masters.publish()
            run_passes(stage, [batch] * count, _OBJECTIVES[work.conversations])
            gradients = stage.take_gradients()
            norms.squared(gradients)
            optimizer.update(gradients, step=1, learning_rate=1.0, divisor=1.0)
            del gradients

    return take_step


def enough_micro_batches(work: Workload, layout: Layout, stage: int) -> int:
    """The stage must fill up with activations again once all its gradients exist."""
    whole = fullest_count(work, layout, stage)
    least = layout.pp - stage + 1 if layout.interleave == 1 else 2 * layout.pp
    most = most_in_flight(layout, stage, whole)
    alike = (each for each in range(least, whole) if most_in_flight(layout, stage, each) == most)
    return next(alike, whole)
