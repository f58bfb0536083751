"""A job with every default settled: all that its result depends on."""

import math
import sys
from bisect import bisect_left
from collections import Counter
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

from outlast_api.architecture import Architecture
from outlast_api.model_spec import ModelSpec
from outlast_api.schema import Record
from outlast_api.training_spec import Objective, Optimizer, Precision, Schedule, TrainingPhase
from outlast_core.data.order import Change
from outlast_core.data.prepared import PreparedData
from outlast_core.weights.source import WeightsSource


class Budget(NamedTuple):
    """A length in samples, as so many batches of one size."""

    batches: int
    size: int


class ResolvedTraining(Record):
    steps: int
    global_batch_size: int
    """Until a phase changes it, as with the learning rate."""
    learning_rate: float
    warmup_steps: int
    schedule: Schedule
    optimizer: Optimizer
    precision: Precision
    seed: int
    validation_every: int
    validation_samples: int
    phases: list[TrainingPhase] = []
    """Without their sources. Of two at one step, the later has the last word."""
    mixes: dict[int, dict[int, float]] = {}
    """From each step at which the mix changes, the weights by the sources' places."""
    budget: Budget | None = None
    """If the length is in samples and the batch size changes. The schedule then follows samples,
    so that a new batch size moves no earlier step's rate."""
    beta: float = 0.1
    """Only DPO reads it."""

    def batch_at(self, step: int) -> int:
        """The number of the batch that a step trains on."""
        return step + sum(phase.skip_steps for phase in self.phases if phase.from_step <= step)

    def batch_size_at(self, step: int) -> int:
        return in_force_at(step, self._batch_sizes())

    def largest_batch_from(self, step: int) -> int:
        return max([self.batch_size_at(step), *self.steps_by_batch_size(step)])

    def steps_by_batch_size(self, first_step: int) -> Counter[int]:
        sizes, steps = self._batch_sizes(), Counter[int]()
        for first, stop in pairwise([*sorted(sizes), sys.maxsize]):
            steps[sizes[first]] += len(range(max(first, first_step), min(stop, self.steps + 1)))
        return +steps

    def new_data_steps(self) -> list[int]:
        """Those at which the mix or the batch size changes, and so the level of the loss may."""
        sizes = sorted(self._batch_sizes().items())
        resized = (step for (_, before), (step, size) in pairwise(sizes) if size != before)
        return sorted({*resized, *self.mixes})

    def changes(self) -> list[Change]:
        """The batches that a phase skips are already of its own size and mix."""
        phases = sorted(self.phases, key=lambda phase: phase.from_step)
        starts = [phase.from_step for phase in phases]
        skipped = [0, *accumulate(phase.skip_steps for phase in phases)]
        sizes, changes = self._batch_sizes(), []
        size = self.global_batch_size
        for step in self.new_data_steps():
            size = sizes.get(step, size)
            batch = step + skipped[bisect_left(starts, step)]
            changes.append(Change(batch, size, self.mixes.get(step)))
        return changes

    def decays(self) -> dict[int, float]:
        """For each drop of the rate, the last step before it and the factor after it."""
        points = self.schedule.decay_points if self.schedule.type == "multiStep" else []
        length, size = self.budget or (self.steps, 1)
        # As decimals: in floats, 0.07 * 100 is a little more than 7.
        marks = {math.ceil(Fraction(str(p.at)) * length) * size: p.factor for p in points}
        return {self.step_reaching(mark): factor for mark, factor in marks.items()}

    def peak_rate_at(self, step: int) -> float:
        rates = {p.from_step: p.learning_rate for p in self.phases if p.learning_rate}
        return in_force_at(step, {0: self.learning_rate} | rates)

    def learning_rate_at(self, step: int) -> float:
        """Steps count from 1, and the last step of the warm-up is at the peak."""
        factor = min(1.0, step / max(self.warmup_steps, 1))
        if self.schedule.type == "cosine" and step > self.warmup_steps:
            warm = self._spent_by(self.warmup_steps)
            progress = min(1.0, (self._spent_by(step) - warm) / (self.length - warm))
            floor = self.schedule.final_factor
            factor = floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
        passed = [drop for last_step, drop in self.decays().items() if step > last_step]
        return self.peak_rate_at(step) * factor * (passed[-1] if passed else 1.0)

    @property
    def length(self) -> int:
        """In what the schedule follows: samples with a `budget`, and otherwise steps."""
        return math.prod(self.budget) if self.budget else self.steps

    def step_reaching(self, mark: int) -> int:
        """The first step by whose end so much of the `length` is spent."""
        for first, stop, each in self._spending():
            if mark <= (stop - first) * each:
                break
            mark -= (stop - first) * each
        return first - 1 - (-mark // each)

    def _spent_by(self, step: int) -> int:
        spans = self._spending()
        return sum(max(min(stop, step + 1) - first, 0) * each for first, stop, each in spans)

    def _spending(self) -> list[tuple[int, int, int]]:
        """Runs of steps, as a first and a stop, with what each of their steps spends."""
        sizes = self._batch_sizes() if self.budget else {0: 1}
        spans = pairwise([*sorted(sizes), sys.maxsize])
        return [(max(first, 1), stop, sizes[first]) for first, stop in spans]

    def _batch_sizes(self) -> dict[int, int]:
        sizes = {p.from_step: p.global_batch_size for p in self.phases if p.global_batch_size}
        return {0: self.global_batch_size} | sizes


def in_force_at[T](step: int, by_first_step: dict[int, T]) -> T:
    return by_first_step[max(first for first in by_first_step if first <= step)]


class Branch(Record):
    """What `model.fromCheckpoint` named: the past that a job takes over."""

    checkpoint: str
    """The URI of its folder."""
    step: int
    training: ResolvedTraining
    """With the phases, skips and mixes up to `step` alone."""
    sources: int
    """How many of the job's first sources those steps may have read."""
    model: ModelSpec
    """That of the run's first job, which chose the tokenizer."""


class ResolvedJob(Record):
    model: Architecture
    data: PreparedData
    training: ResolvedTraining
    objective: Objective = "pretrain"
    weights: WeightsSource | None = None
    """None for a model that starts from random weights."""
    branch: Branch | None = None

    @property
    def first_step(self) -> int:
        return self.branch.step + 1 if self.branch else 1

    def skipping(self, skips: list[TrainingPhase]) -> ResolvedJob:
        training = self.training.model_copy(update={"phases": [*self.training.phases, *skips]})
        return self.model_copy(update={"training": training})

    def for_planning(self, step: int) -> ResolvedJob:
        """One layout must hold every batch from `step` on."""
        size = {"global_batch_size": self.training.largest_batch_from(step)}
        return self.model_copy(update={"training": self.training.model_copy(update=size)})
