"""`spec.checkpoint` and `spec.recovery`: what a job saves, and what it does about faults."""

from typing import Annotated, Literal

from pydantic import Field

from outlast_api.quantities import Duration
from outlast_api.schema import Count, Section

SpikeAnswer = Literal["rollBack", "replay", "alert"]


class CheckpointSpec(Section):
    """When checkpoints are saved and how many stay."""

    max_interval: Duration = "5m"
    """The longest time between two checkpoints. Frequent failures make it shorter."""
    keep: Count = 3
    """Newest checkpoints to keep, beside a few older ones that thin out with age."""
    keep_every: Annotated[Count, Field(le=10**9)] | None = None
    """Save every step that is a multiple of this, and pin it."""


class RecoverySpec(Section):
    """What the job does about faults by itself."""

    on_loss_spike: SpikeAnswer = "rollBack"
    """rollBack replays a lasting spike, and skips its batches if it returns. replay goes on
    through one that returns. alert only reports it."""


class TuningRecovery(RecoverySpec):
    """What the job does about faults by itself."""

    on_loss_spike: SpikeAnswer = "replay"
    """replay takes the steps of a lasting spike again, and goes on through one that returns, so
    no sample is left out. rollBack skips its batches then. alert only reports it."""
