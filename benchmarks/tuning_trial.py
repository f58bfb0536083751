"""One run of benchmarks/tuning.py, and Outlast's side of it."""

import resource
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from outlast_api.job import JobSpec
from outlast_core.attempt import Attempt, Milestone, SnapshotPiece, StepResult, Vitals, Wishes
from outlast_core.data.chat.stored import open_samples
from outlast_core.data.samples import Sample, Samples
from outlast_core.machine import memory_bytes
from outlast_core.planning.devices import cpu_device
from outlast_core.planning.planner import plan_job
from outlast_core.planning.resolved import ResolvedJob
from outlast_train.engine.loop import train


@dataclass
class Trial:
    spec: JobSpec
    job: ResolvedJob
    model: str
    threads: int
    clock: str
    began: float = 0.0
    seconds: float = 0.0
    peak_bytes: int = 0

    def samples(self) -> Samples:
        job = self.job
        return open_samples(
            job.data,
            self.spec.output,
            seed=job.training.seed,
            global_batch_size=job.training.global_batch_size,
            vocab_size=job.model.vocab_size,
            validation_samples=0,
        )

    def epoch(self) -> list[Sample]:
        samples, steps = self.samples(), range(1, self.job.training.steps + 1)
        return samples.training.read([id for step in steps for id in samples.training_ids(step)])

    def start(self) -> None:
        self.began = self._now()

    def step_done(self) -> None:
        self.seconds = self._now() - self.began
        self.peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def _now(self) -> float:
        return time.perf_counter() if self.clock == "wall" else time.process_time()


@dataclass
class _Host:
    trial: Trial
    folder: Path
    vitals: Vitals = field(default_factory=Vitals)

    def reached(self, milestone: Milestone) -> None:
        """Only the end of the last step counts."""

    def wishes(self) -> Wishes:
        return Wishes()

    def step_done(self, result: StepResult) -> None:
        self.trial.step_done()

    def snapshot_path(self, last: bool) -> Path:
        return self.folder / "snapshot"

    def snapshot_done(self, piece: SnapshotPiece) -> None:
        """The last snapshot follows the timed steps."""


def run_outlast(trial: Trial, folder: Path) -> None:
    layout = plan_job(trial.spec, trial.job, 1, cpu_device(memory_bytes())).layout
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # An output of its own, so that no run finds the reference of another.
    attempt = Attempt(job=trial.job, output=str(folder), layout=layout)
    trial.start()
    train(attempt, _Host(trial, folder), torch.device("cpu"), trial.samples())
    dist.destroy_process_group()
