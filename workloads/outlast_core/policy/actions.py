"""What the coordinator asks for."""

from dataclasses import dataclass
from typing import Literal

from outlast_core.output.log import CheckpointId
from outlast_core.output.manifest import Manifest
from outlast_core.planning.layout import Layout

Task = Literal["train", "export"]


@dataclass(frozen=True)
class Launch:
    """Start an attempt. `nodes` hold consecutive ranks, in this order."""

    attempt: int
    task: Task
    nodes: tuple[str, ...]
    layout: Layout
    checkpoint: CheckpointId | None


@dataclass(frozen=True)
class AskToSave:
    attempt: int
    node: str
    stop: bool


@dataclass(frozen=True)
class Abort:
    """End whatever ranks run on these nodes."""

    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Upload:
    checkpoint: CheckpointId
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class CommitCheckpoint:
    checkpoint: CheckpointId
    manifest: Manifest
    damaged: frozenset[CheckpointId]


@dataclass(frozen=True)
class FinishRun:
    pass


@dataclass(frozen=True)
class Release:
    """Let a leaving node exit: it holds nothing that the job still needs."""

    node: str


@dataclass(frozen=True)
class Announce:
    reason: str
    message: str
    warning: bool = False


Action = Launch | AskToSave | Abort | Upload | CommitCheckpoint | FinishRun | Release | Announce
