"""One timed run of one side, and Outlast's side of it."""

import re
import sysconfig
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from threading import Barrier
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from outlast_api.model_spec import ModelSpec
from outlast_api.training_spec import Optimizer, Schedule
from outlast_core.attempt import Attempt, Milestone, SnapshotPiece, StepResult, Vitals, Wishes
from outlast_core.data.batch import Batch
from outlast_core.data.prepared import PreparedData
from outlast_core.planning.layout import Layout
from outlast_core.planning.resolved import ResolvedJob, ResolvedTraining
from outlast_train.engine.loop import train
from outlast_train.parallel.groups import join_world

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


class Finished(Exception):
    """Spares a run its last snapshot."""


@dataclass
class Trial:
    """One worker's part in a run. It is also the engine's batches and its host."""

    job: ResolvedJob
    rows: NDArray[np.int64]
    micro_batch_size: int
    threads: int
    """Of this worker."""
    clock: str
    gpu: int | None
    workers: int = 1
    rank: int = 0
    switches: frozenset[str] = frozenset()
    """Those of its side's settings that are on."""
    folder: Path = Path()
    turns: Barrier | None = None
    """Shared by two sides, which then take their steps in turn."""
    leads: bool = True
    step_starts: list[float] = field(default_factory=list)
    """Of each step after the first."""
    step_ends: list[float] = field(default_factory=list)
    validation_rows: int = 0
    vitals: Vitals = field(default_factory=Vitals)

    @property
    def layout(self) -> Layout:
        return Layout(
            dp=self.workers,
            tp=1,
            stage_layers=(self.job.model.layers,),
            micro_batch_size=self.micro_batch_size,
        )

    def join(self) -> torch.device:
        path = str(self.folder / "meeting")
        store = dist.FileStore(path, self.workers) if self.workers > 1 else dist.HashStore()
        return join_world(store, self.rank, self.workers, self.gpu)

    def check_shape(self, peer: str, model: torch.nn.Module) -> None:
        theirs = sum(parameter.numel() for parameter in model.parameters())
        if theirs != (ours := self.job.model.parameters):
            raise ValueError(f"{peer} has {theirs:,} parameters, and Outlast {ours:,}")

    def training(self, step: int, rows: range) -> Batch:
        ids = (step - 1) * self.job.training.global_batch_size + np.array(rows)
        tokens, targets = self.rows[ids, :-1], self.rows[ids, 1:]
        zeros = np.zeros_like(tokens)
        weights = np.ones(tokens.shape, np.float32)
        return Batch(tokens, targets, weights, zeros + np.arange(tokens.shape[1]), zeros, ids)

    def validation(self, rows: range) -> Batch:
        return self.training(1, rows)

    def reached(self, milestone: Milestone) -> None:
        """Only steps are timed."""

    def wishes(self) -> Wishes:
        return Wishes()

    def step_done(self, result: StepResult | None = None) -> None:
        if self.gpu is not None:
            torch.cuda.synchronize()
        done = len(self.step_ends) + 1
        if self.turns:
            self.turns.wait()
        self.step_ends.append(CLOCKS[self.clock]())
        # The sides take their first steps together, and nobody follows the last.
        if self.turns and done != (1 if self.leads else self.job.training.steps):
            self.turns.wait()
        self.step_starts.append(CLOCKS[self.clock]())

    def snapshot_path(self, last: bool) -> Path:
        raise Finished

    def snapshot_done(self, piece: SnapshotPiece) -> None:
        """No snapshot is taken."""


def outlast(trial: Trial) -> None:
    device = trial.join()
    attempt = Attempt(job=trial.job, output=str(trial.folder), layout=trial.layout)
    train(attempt, trial, device, trial)


def source_rows(vocab_size: int, count: int, length: int) -> NDArray[np.int64]:
    """The standard library's words and signs, each numbered by its rank in frequency."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = re.findall(rb"\w+|\s+|.", b"".join(file.read_bytes() for file in files))
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common())}
    ids = np.minimum([ranks[word] for word in words], vocab_size - 1)
    starts = np.random.default_rng(0).integers(len(ids) - length, size=(count, 1))
    return np.asarray(ids[starts + np.arange(length + 1)], np.int64)


def make_job(preset: Any, vocab_size: int, precision: Any, options: Any) -> ResolvedJob:
    training = ResolvedTraining(
        steps=1 + options.steps,
        global_batch_size=options.batch,
        learning_rate=3e-4,
        warmup_steps=0,
        schedule=Schedule(type="constant"),
        optimizer=Optimizer(),
        precision=precision,
        seed=0,
        validation_every=1,
        validation_samples=1,
    )
    model = ModelSpec(preset=preset).architecture()
    changes = {"vocab_size": vocab_size, "layers": options.layers or model.layers}
    model = model.model_copy(update=changes)
    data = PreparedData.model_construct(sequence_length=options.length)
    return ResolvedJob(model=model, data=data, training=training)
