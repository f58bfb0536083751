"""What the coordinator asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from outlast_api.report import Phase
from outlast_core.output.log import CheckpointId, Rollback
from outlast_core.output.manifest import Manifest
from outlast_core.planning.layout import Layout

Task = Literal["train", "export"]


class Share(NamedTuple):
    """The files of a snapshot that one node's ranks wrote."""

    snapshot: CheckpointId
    place: int
    """Of that node in its attempt."""


@dataclass(frozen=True)
class Launch:
    """Start an attempt. `nodes` hold consecutive ranks, in this order."""

    attempt: int
    task: Task
    nodes: tuple[str, ...]
    layout: Layout
    start: CheckpointId | None
    sources: tuple[str, ...]
    """For each share of `start`, a node that holds it. Empty if it comes from the store."""
    manifest: Manifest | None
    """Of `start`, if nodes hold it."""
    usual_grad_norm: float | None


@dataclass(frozen=True)
class AskToSave:
    attempt: int
    node: str
    stop: bool


@dataclass(frozen=True)
class Abort:
    """End whatever ranks run on these nodes."""

    nodes: tuple[str, ...]
    stack_of: int | None = None
    """A rank whose stack is to be recorded first."""


@dataclass(frozen=True)
class Examine:
    """Have a node take its self-test again."""

    node: str


@dataclass(frozen=True)
class Keep:
    """Of the snapshots before `before`, the node is to hold these shares and no others."""

    node: str
    shares: frozenset[Share]
    before: CheckpointId
    manifests: Mapping[CheckpointId, Manifest] = field(compare=False)


@dataclass(frozen=True)
class Copy:
    share: Share
    source: str
    target: str


@dataclass(frozen=True)
class Upload:
    checkpoint: CheckpointId
    sources: tuple[str, ...]
    """For each share, the node that is to store it."""


@dataclass(frozen=True)
class CommitCheckpoint:
    checkpoint: CheckpointId
    manifest: Manifest
    damaged: frozenset[CheckpointId]


@dataclass(frozen=True)
class RecordRollback:
    entry: Rollback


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
    suspect: str = ""
    """The machine that a fault is held against."""


NodeAction = Launch | AskToSave | Abort | Examine | Keep | Copy | Upload | Release
LogAction = CommitCheckpoint | RecordRollback | FinishRun
Action = NodeAction | LogAction | Announce


class Outbox:
    """What the parts of the policy have decided: actions to take, and the state to show."""

    def __init__(self, phase: Phase) -> None:
        self.phase, self.reason, self.message = phase, "WaitingForNodes", ""
        self._actions: list[Action] = []

    def show(self, phase: Phase, reason: str, message: str = "") -> None:
        self.phase, self.reason, self.message = phase, reason, message

    def add(self, *actions: Action) -> None:
        self._actions += actions

    def warn(self, reason: str, message: str, suspect: str = "") -> None:
        self.add(Announce(reason, message, warning=True, suspect=suspect))

    def take(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions
