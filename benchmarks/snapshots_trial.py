"""The job of benchmarks/snapshots.py, and a host for it."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from outlast_api.architecture import Architecture
from outlast_api.training_spec import Optimizer, Schedule
from outlast_core.attempt import (
    Attempt,
    InMemory,
    Milestone,
    SnapshotPiece,
    StepResult,
    Vitals,
    Wishes,
)
from outlast_core.data.batch import Batch
from outlast_core.data.prepared import PreparedData
from outlast_core.planning.layout import Layout
from outlast_core.planning.resolved import ResolvedJob, ResolvedTraining
from outlast_train.engine.loop import train

CPU = torch.device("cpu")


def make_job(length: int) -> ResolvedJob:
    model = Architecture(
        layers=12, hidden_size=768, heads=12, kv_heads=12, ffn_size=2048, vocab_size=2048
    )
    training = ResolvedTraining(
        steps=10**6,
        global_batch_size=1,
        learning_rate=1e-4,
        warmup_steps=0,
        schedule=Schedule(type="constant"),
        optimizer=Optimizer(),
        precision="fp32",
        seed=0,
        validation_every=1,
        validation_samples=1,
    )
    data = PreparedData.model_construct(sequence_length=length)
    return ResolvedJob(model=model, data=data, training=training)


def replicated(job: ResolvedJob, replicas: int) -> Layout:
    return Layout(dp=replicas, tp=1, stage_layers=(job.model.layers,), micro_batch_size=1)


@dataclass
class Trial:
    """One rank's attempt. It is also the engine's batches and its host."""

    job: ResolvedJob
    folder: Path
    save: bool = False
    stop: bool = False
    vitals: Vitals = field(default_factory=Vitals)
    times: dict[Milestone, float] = field(default_factory=dict)
    piece: SnapshotPiece | None = None
    validation_rows: int = 0
    device: torch.device = CPU

    def train(self, snapshot: InMemory | None = None) -> None:
        layout = replicated(self.job, dist.get_world_size())
        attempt = Attempt(job=self.job, output="", layout=layout, snapshot=snapshot)
        train(attempt, self, self.device, self)

    def training(self, step: int, rows: range) -> Batch:
        shape = len(rows), self.job.data.sequence_length
        tokens = np.random.default_rng(step).integers(self.job.model.vocab_size, size=shape)
        zeros = np.zeros_like(tokens)
        return Batch(tokens, np.roll(tokens, -1), np.ones(shape, np.float32), zeros, zeros, zeros)

    def validation(self, rows: range) -> Batch:
        return self.training(0, rows)

    def reached(self, milestone: Milestone) -> None:
        if milestone == "formed" and dist.get_world_size() > 1:
            dist.barrier()
        self.times[milestone] = time.perf_counter()

    def wishes(self) -> Wishes:
        return Wishes(save=self.save, stop=self.stop)

    def step_done(self, result: StepResult) -> None:
        """Steps are not timed."""

    def snapshot_path(self, last: bool) -> Path:
        return self.folder / str(dist.get_rank())

    def snapshot_done(self, piece: SnapshotPiece) -> None:
        self.piece = piece
