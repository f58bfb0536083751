"""`spec.training`: the length of the run, its schedule and its optimizer."""

from itertools import pairwise
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from outlast_api.data_spec import MAX_SOURCES, Source, check_weights
from outlast_api.quantities import Tokens
from outlast_api.schema import Count, Natural, Number, Section, field_error

MAX_BATCH_SIZE = 1_048_576
EMPTY_PHASE = "give at least one of learningRate, globalBatchSize, sources and skipSteps"
PHASES_OF_DPO = (
    "a DPOJob's phases take only learningRate and skipSteps, since its reference is stored by batch"
)

Objective = Literal["pretrain", "sft", "dpo"]
SAMPLE_NAMES: dict[Objective, str] = {
    "pretrain": "sequences",
    "sft": "conversations",
    "dpo": "pairs",
}
ScheduleType = Literal["multiStep", "cosine", "constant"]
Precision = Literal["bf16", "fp32"]
Share = Annotated[Number, Field(ge=0, le=1)]
Beta = Annotated[Number, Field(ge=0, lt=1)]


class DecayPoint(Section):
    """One drop of the multiStep schedule."""

    at: Annotated[Number, Field(gt=0, lt=1)]
    """The share of the run after which the rate drops."""
    factor: Share
    """The new rate, as a share of the peak."""


class Schedule(Section):
    """How the learning rate moves from step to step."""

    type: ScheduleType = "multiStep"
    """What follows the warm-up."""
    warmup_steps: Annotated[Natural, Field(le=10**9)] | None = None
    """Steps of linear warm-up. Default: 2000, or a tenth of a run shorter than 20,000 steps."""
    decay_points: Annotated[list[DecayPoint], Field(max_length=32)] = [
        DecayPoint.model_construct(at=0.8, factor=0.316),
        DecayPoint.model_construct(at=0.9, factor=0.1),
    ]
    """The drops of multiStep, in order."""
    final_factor: Share = 0.1
    """Where cosine ends, as a share of the peak."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if any(earlier.at >= later.at for earlier, later in pairwise(self.decay_points)):
            raise field_error("decayPoints", "each point must come after the one before it")
        return self


class Optimizer(Section):
    """AdamW's settings."""

    beta1: Beta = 0.9
    """Decay of the first moment."""
    beta2: Beta = 0.95
    """Decay of the second moment."""
    epsilon: Annotated[Number, Field(gt=0)] = 1e-8
    """Added to the root of the second moment."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.1
    """Decoupled weight decay, on every matrix and on no norm weight."""
    gradient_clip: Annotated[Number, Field(gt=0)] = 1.0
    """The largest global gradient norm that reaches the optimizer."""


class TrainingPhase(Section):
    """A change to the run from one step on. What it leaves out stays as it was."""

    from_step: Annotated[Count, Field(le=10**9)]
    """The first step that it changes."""
    learning_rate: Annotated[Number, Field(gt=0)] | None = None
    """The new peak learning rate. The schedule still scales it."""
    global_batch_size: Annotated[Count, Field(le=MAX_BATCH_SIZE)] | None = None
    """The new batch size. A length in tokens or epochs then takes another number of steps. Not
    for DPOJob."""
    sources: Annotated[list[Source], Field(min_length=1, max_length=MAX_SOURCES)] | None = None
    """The whole new mix. A source that the job has read before, by its uri and textField, goes on
    where it was. Not for DPOJob."""
    skip_steps: Annotated[Natural, Field(le=10**9)] = 0
    """Batches to pass over: fromStep trains on the batch that would have come this much later."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.learning_rate or self.global_batch_size or self.sources or self.skip_steps):
            raise ValueError(EMPTY_PHASE)
        check_weights("sources", self.sources or [])
        return self


class TrainingSpec(Section):
    """How long and how to train. Give exactly one of tokens, steps and epochs."""

    needs_length: ClassVar[bool] = True

    tokens: Tokens | None = None
    """Tokens to train on, rounded up to whole steps. K, M, B and T are powers of 1,000."""
    steps: Annotated[Count, Field(le=10**9)] | None = None
    """Optimizer steps to take."""
    epochs: Annotated[Number, Field(gt=0, le=10**6)] | None = None
    """The length as a multiple of the size of all sources, rounded up to whole steps."""
    global_batch_size: Annotated[Count, Field(le=MAX_BATCH_SIZE)] | None = None
    """Sequences in a step, on any number of nodes. Default: the preset's, else the scaling
    law's."""
    learning_rate: Annotated[Number, Field(gt=0)] | None = None
    """The peak learning rate. Default: the preset's, else the scaling law's. With weights or
    fromJob, a tenth of the law's rate for 2T tokens."""
    schedule: Schedule = Schedule.model_construct()
    """How the learning rate moves from step to step."""
    optimizer: Optimizer = Optimizer.model_construct()
    """AdamW's settings."""
    precision: Precision = "bf16"
    """The precision of compute. Master weights, gradients and moments are always fp32."""
    seed: Annotated[Natural, Field(le=2**53)] = 0
    """Decides the initial weights and the sample order."""
    phases: Annotated[list[TrainingPhase], Field(max_length=1024)] = []
    """Changes from a step on. One that starts after the current step may be added or edited while
    the job runs."""
    validation_every: Count | None = None
    """Steps between two measurements of the validation loss; the last step has one too.
    Default: a tenth of the run, and at most 1000."""
    validation_samples: Annotated[Count, Field(le=MAX_BATCH_SIZE)] | None = None
    """Samples in one measurement, always the same ones. Default: one global batch."""

    @model_validator(mode="after")
    def _check_one_length(self) -> Self:
        given = 3 - [self.tokens, self.steps, self.epochs].count(None)
        if given > 1 or (self.needs_length and not given):
            how_many = "exactly" if self.needs_length else "at most"
            raise ValueError(f"give {how_many} one of tokens, steps and epochs")
        return self


class TuningSchedule(Schedule):
    """How the learning rate moves from step to step."""

    type: ScheduleType = "cosine"
    """What follows the warm-up."""


class TuningTraining(TrainingSpec):
    """How long and how to train. Give at most one of tokens, steps and epochs."""

    needs_length: ClassVar[bool] = False

    epochs: Annotated[Number, Field(gt=0, le=10**6)] | None = None
    """The length as a multiple of the size of all sources, rounded up to whole steps. Default:
    for SFTJob 4, or 2 from 20B parameters on; for DPOJob 1."""
    global_batch_size: Annotated[Count, Field(le=MAX_BATCH_SIZE)] | None = None
    """Conversations or pairs in a step, on any number of nodes. Default: 128 for SFTJob and 512
    for DPOJob, or as few as 8 if the run would otherwise have under 100 steps."""
    learning_rate: Annotated[Number, Field(gt=0)] | None = None
    """The peak learning rate. Default: for SFTJob 1e-5, or 5e-6 from 20B parameters on; for
    DPOJob 5e-6."""
    schedule: TuningSchedule = TuningSchedule.model_construct()
    """How the learning rate moves from step to step."""


class DPOTraining(TuningTraining):
    """How long and how to train. Give at most one of tokens, steps and epochs."""

    beta: Annotated[Number, Field(gt=0)] = 0.1
    """The scale of DPO's reward. A larger one keeps the model nearer to its starting weights."""

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        for number, phase in enumerate(self.phases):
            if phase.sources or phase.global_batch_size:
                raise field_error(f"phases[{number}]", PHASES_OF_DPO)
        return self
