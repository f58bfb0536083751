"""A job with every default settled: all that its result depends on."""

import math
from fractions import Fraction

from outlast_api.architecture import Architecture
from outlast_api.schema import Record
from outlast_api.training_spec import Objective, Optimizer, Precision, Schedule, TrainingPhase
from outlast_core.data.prepared import PreparedData
from outlast_core.weights.source import WeightsSource


class ResolvedTraining(Record):
    steps: int
    global_batch_size: int
    learning_rate: float
    warmup_steps: int
    schedule: Schedule
    optimizer: Optimizer
    precision: Precision
    seed: int
    validation_every: int
    validation_samples: int
    phases: list[TrainingPhase] = []
    beta: float = 0.1
    """Only DPO reads it."""

    def batch_at(self, step: int) -> int:
        """The number of the batch that a step trains on."""
        return step + sum(phase.skip_steps for phase in self.phases if phase.from_step <= step)

    def decays(self) -> dict[int, float]:
        """For each drop of the rate, the last step before it and the factor after it."""
        points = self.schedule.decay_points if self.schedule.type == "multiStep" else []
        # As decimals: in floats, 0.07 * 100 is a little more than 7.
        return {math.ceil(Fraction(str(p.at)) * self.steps): p.factor for p in points}

    def learning_rate_at(self, step: int) -> float:
        """Steps count from 1, and the last step of the warm-up is at the peak."""
        factor = min(1.0, step / max(self.warmup_steps, 1))
        if self.schedule.type == "cosine" and step > self.warmup_steps:
            progress = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
            floor = self.schedule.final_factor
            factor = floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
        passed = [drop for last_step, drop in self.decays().items() if step > last_step]
        return self.learning_rate * factor * (passed[-1] if passed else 1.0)


class ResolvedJob(Record):
    model: Architecture
    data: PreparedData
    training: ResolvedTraining
    objective: Objective = "pretrain"
    weights: WeightsSource | None = None
    """None for a model that starts from random weights."""
