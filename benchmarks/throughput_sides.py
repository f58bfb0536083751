"""Runs each side in processes of its own, and finds its best settings."""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from throughput_peak import use_of_gpu
from throughput_trial import Finished, Trial


@dataclass(frozen=True)
class Side:
    title: str
    package: str
    function: str
    switches: tuple[str, ...] = ()
    """Settings that may help, in the order in which they are tried."""
    goal: float = 1.0
    """How many times as fast Outlast is meant to be."""


SIDES = {
    "outlast": Side("Outlast", "outlast_train", "throughput_trial:outlast"),
    "trainer": Side("Trainer", "transformers", "throughput_trainer:trainer", ("compiled",), 1.5),
    "torchtitan": Side(
        "torchtitan",
        "torchtitan",
        "throughput_titan:titan",
        ("chunked", "replicated", "compiled"),
        1.25,
    ),
}


class Figures(NamedTuple):
    tokens_per_second: float
    """0 if it ran out of memory."""
    micro_batch_size: int
    switches: frozenset[str]
    remarks: str = ""
    step_seconds: tuple[float, ...] = ()

    @property
    def settings(self) -> str:
        return ", ".join([f"micro-batch {self.micro_batch_size}", *sorted(self.switches)])


class Runner:
    """Has a process that imports one side, once, so that no side runs under another's patches."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self._host = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))

    def close(self) -> None:
        self._host.shutdown()

    def measure(self, trial: Trial) -> Figures:
        figures = self._host.submit(_run_workers, self.side, trial).result()
        speed = f"{figures.tokens_per_second:,.0f} tokens/s"
        print(f"  {self.side.title}, {figures.settings}: {speed}", file=sys.stderr)
        return figures

    def search(self, trial: Trial, sizes: list[int], switches: list[str]) -> Figures:
        """The best micro-batch, and then each switch if it helps."""
        runs = [self.measure(replace(trial, micro_batch_size=size)) for size in sizes]
        best = max(runs, key=speed_of)
        for switch in switches:
            switched = best._replace(switches=best.switches | {switch})
            best = max(best, self.measure(set_as(trial, switched)), key=speed_of)
        return best


def contest(ours: Runner, theirs: Runner, trials: tuple[Trial, Trial]) -> tuple[Figures, Figures]:
    """Step by step in turn, as a shared CPU's speed drifts. A GPU has room for one at a time."""
    first, second = trials
    if first.gpu is not None:
        return ours.measure(first), theirs.measure(second)
    with multiprocessing.Manager() as manager, ThreadPoolExecutor() as threads:
        # Only Outlast's first rank hears of a step. The others wait for it in a collective.
        turns = manager.Barrier(1 + second.workers)
        leading = threads.submit(ours.measure, replace(first, turns=turns))
        following = threads.submit(theirs.measure, replace(second, turns=turns, leads=False))
        wait([leading, following], return_when=FIRST_EXCEPTION)
        # Frees a side whose opponent has failed.
        turns.abort()
        return leading.result(), following.result()


def speed_of(figures: Figures) -> float:
    return figures.tokens_per_second


def set_as(trial: Trial, figures: Figures) -> Trial:
    return replace(trial, micro_batch_size=figures.micro_batch_size, switches=figures.switches)


def _run_workers(side: Side, trial: Trial) -> Figures:
    # A peer's imports may start CUDA, which would then be of no use in a fork.
    if trial.gpu is None:
        resolve_name(side.function)
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(trial.workers, multiprocessing.get_context("fork")) as workers,
    ):
        parts = [replace(trial, rank=rank, folder=Path(folder)) for rank in range(trial.workers)]
        first, *_ = workers.map(_run_worker, [side] * trial.workers, parts)
    assert first
    return first


def _run_worker(side: Side, trial: Trial) -> Figures | None:
    """Rank 0 keeps the time."""
    if trial.workers > 1:
        rank, size = str(trial.rank), str(trial.workers)
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS=str(trial.threads))
    torch.set_num_threads(trial.threads)
    try:
        with suppress(Finished):
            resolve_name(side.function)(trial)
        if trial.workers > 1:
            dist.barrier()
        return None if trial.rank else _figures(side, trial)
    except torch.OutOfMemoryError:
        return Figures(0, trial.micro_batch_size, trial.switches, "out of memory")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _figures(side: Side, trial: Trial) -> Figures:
    if torch.get_num_threads() != trial.threads:
        raise RuntimeError(f"{side.title} took {torch.get_num_threads()} threads")
    tokens = trial.job.training.global_batch_size * trial.job.data.sequence_length
    steps = np.subtract(trial.step_ends[1:], trial.step_starts[:-1])
    if trial.clock == "cpu":
        steps *= trial.workers
    seconds = float(np.median(steps))
    planned = side == SIDES["outlast"]
    remarks = "" if trial.gpu is None else use_of_gpu(trial, seconds, planned)
    return Figures(tokens / seconds, trial.micro_batch_size, trial.switches, remarks, tuple(steps))
