"""The one small protocol between the engine and whatever hosts it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from outlast_api.errors import OutlastError
from outlast_api.schema import Record
from outlast_core.output.manifest import Manifest, RankFile, TensorInfo
from outlast_core.planning.layout import Layout
from outlast_core.planning.resolved import ResolvedJob


class NumericsError(OutlastError):
    """A step's loss or gradient was not finite, twice. The weights were left as they were."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step

    def __reduce__(self) -> tuple[type[NumericsError], tuple[str, int]]:
        return type(self), (str(self), self.step)


class CorruptionError(OutlastError):
    """Hardware gave a wrong result. The weights were left as they were."""

    def __init__(self, message: str, suspects: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.suspects = suspects
        """The ranks among which the fault lies, if that is known."""


class InMemory(Record):
    """A snapshot that nodes hold."""

    manifest: Manifest
    files: list[str]
    """For each rank that saved it, the nearest copy: a path, a peer's URL or a store's URI."""
    token: str
    """What peers demand."""


class KeptSteps(Record):
    """The steps that must each get a checkpoint, whatever the clock says."""

    every: int | None = None
    named: list[int] = []

    def __contains__(self, step: int) -> bool:
        return step in self.named or bool(step and self.every and step % self.every == 0)


class Attempt(Record):
    """One stretch of training, in one layout."""

    job: ResolvedJob
    output: str
    layout: Layout
    checkpoint: str | None = None
    """The URI of the checkpoint folder to start from."""
    snapshot: InMemory | None = None
    """Or the snapshot to start from. With neither, the initial weights."""
    usual_grad_norm: float | None = None
    """Of the steps before this attempt, to judge its first ones by."""
    scratch: Path | None = None
    """A folder of this node and this job that outlives the attempt."""
    kept_steps: KeptSteps = KeptSteps.model_construct()


StepPhase = Literal["data", "passes", "reduce", "snapshot", "update", "validation"]


class StepDetails(Record):
    """What metrics and trackers show of a step, and the history does not keep."""

    source_losses: dict[int, float] = {}
    """By the source's place in the spec, for those that the step had a target of."""
    layer_grad_norms: dict[str, float] = {}
    """Of `embedding`, each layer by its number, and `head`. Their squares sum to the whole's."""
    phase_seconds: dict[StepPhase, float] = {}
    """Rank 0's time in the phases that its device has finished since the step before."""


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
    validation_bits_per_byte: float | None = None
    """For pretraining with a tokenizer, over all validation sources."""
    validation_bits_per_byte_by_source: dict[str, float] | None = None
    reward_margin: float | None = None
    """For DPO, the mean over the step's pairs of the chosen reply's reward less the rejected's."""
    reward_accuracy: float | None = None
    """For DPO, the share of the step's pairs whose chosen reply has the higher reward."""
    validation_reward_margin: float | None = None
    validation_reward_accuracy: float | None = None
    details: StepDetails | None = None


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
    cost: float = 0.0
    """Seconds that it took from training: the loop's pause, and a share of the cores."""
    lineage: int = 0
    """A checksum of the totals of this attempt's steps, as this rank saw them. Pieces that differ
    in it come from a collective that returned garbage."""


class Wishes(Record):
    save: bool = False
    """Take a snapshot after this step."""
    stop: bool = False
    """Take a snapshot after this step, and end the attempt."""
    no_room: bool = False
    """This rank cannot take a snapshot now, which overrules `save` but not `stop`."""


Milestone = Literal["formed", "loaded"]
"""The process groups and the empty model stand; every rank has its state."""


@dataclass
class Vitals:
    """Written by the engine, and read by its host from another thread."""

    ticks: int = 0
    """Rises with each small piece of work: a tensor loaded, a layer's forward or backward."""
    excused: bool = False
    """The rank waits for a store, or compiles, so its standing still is no hang."""
    busy_seconds: float = 0.0
    """Time spent in layers' forward passes so far, without any wait for other nodes."""
    work: int = 0
    """The tokens of those passes. The two give a pace that compares across all ranks."""
    reference_pairs: int = 0
    """How many pairs of DPO's reference this rank knows to be stored."""
    memory_bytes: int = 0
    """The most GPU memory reserved so far, or on a CPU the most resident memory."""


class Host(Protocol):
    """No method may block on the network: the training loop calls them."""

    vitals: Vitals

    def reached(self, milestone: Milestone) -> None:
        """Called on every rank."""

    def wishes(self) -> Wishes:
        """Asked once a step. A wish of any rank rides on the step's reduction to all of them.

        Before "loaded", it is also asked once for each batch of DPO's reference, for `stop` alone.
        """

    def step_done(self, result: StepResult) -> None:
        """Called on rank 0 alone, and before any `snapshot_done` of that step there."""

    def snapshot_path(self, last: bool) -> Path:
        """A file in shared memory that this rank may overwrite. The same few come back.

        Only for the last snapshot, or that of a kept step, may this wait until one is free.
        """

    def snapshot_done(self, piece: SnapshotPiece) -> None:
        """Called on every rank, maybe from another thread."""
