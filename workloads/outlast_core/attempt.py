"""The one small protocol between the engine and whatever hosts it."""

from pathlib import Path
from typing import Protocol

from outlast_api.errors import OutlastError
from outlast_api.schema import Record
from outlast_core.output.manifest import RankFile, TensorInfo
from outlast_core.planning.layout import Layout
from outlast_core.planning.resolved import ResolvedJob


class NumericsError(OutlastError):
    """A step's loss or gradient is not finite. The weights were left as they were."""


class Attempt(Record):
    """One stretch of training, in one layout."""

    job: ResolvedJob
    output: str
    layout: Layout
    checkpoint: str | None = None
    """The URI of the checkpoint folder to start from; None for the initial weights."""


class StepResult(Record):
    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    step_tokens: int
    total_tokens: int
    time: float
    sample_digest: int
    """A checksum of the sample ids that the replicas really read, and of their rows."""
    validation_loss: float | None = None


class SnapshotPiece(Record):
    """One rank's file of a snapshot, whole in shared memory."""

    step: int
    total_tokens: int
    rank: int
    path: Path
    file: RankFile
    tensors: dict[str, TensorInfo]
    """The stage's parameters from the first rank of each stage, and none from the others."""
    last: bool
    """Whether the attempt ends with this snapshot."""


class Wishes(Record):
    save: bool = False
    """Take a snapshot after this step."""
    stop: bool = False
    """Take a snapshot after this step, and end the attempt."""


class Host(Protocol):
    """No method may block on the network: the training loop calls them."""

    def wishes(self) -> Wishes:
        """Asked once a step. A wish of any rank rides on the step's reduction to all of them."""

    def step_done(self, result: StepResult) -> None:
        """Called on rank 0 alone, and before any `snapshot_done` of that step there."""

    def snapshot_path(self, last: bool) -> Path:
        """A file in shared memory that this rank may overwrite. The same few come back."""

    def snapshot_done(self, piece: SnapshotPiece) -> None:
        """Called on every rank, maybe from another thread."""
