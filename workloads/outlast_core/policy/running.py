"""What is known of one attempt."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from outlast_core.attempt import Milestone, SnapshotPiece
from outlast_core.planning.devices import Device
from outlast_core.planning.planner import Plan
from outlast_core.policy.actions import Launch
from outlast_core.policy.failures import Cause
from outlast_core.policy.health import Watch

_PHASES = {"formed": "form", "loaded": "load"}
_SETTLING_STEPS = 2


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    node: str
    """Where it showed."""
    rank: int | None = None
    """The one at fault, if that is known."""
    step: int = 0
    """The one that was not finite."""


@dataclass
class Running:
    launch: Launch
    plan: Plan
    device: Device
    workers: int
    """On each node."""
    launched_at: float
    watch: Watch
    phases: dict[str, float] = field(default_factory=dict)
    """The seconds that form, load and first_step took."""
    stepped_at: float | None = None
    sealed_step: int = 0
    sealed_at: float | None = None
    save_asked: bool = True
    """Ranks take an attempt's first snapshot unasked."""
    stop_asked: bool = False
    exported: set[int] = field(default_factory=set)
    slow_machines: set[str] = field(default_factory=set)
    echo: tuple[float, Failure] | None = None
    """A failure that some other fault may yet explain, and when it came by `Silences.clock`."""
    _reached: Counter[Milestone] = field(default_factory=Counter)
    _pieces: dict[int, list[SnapshotPiece]] = field(default_factory=dict)

    @property
    def loaded(self) -> bool:
        return "load" in self.phases or self.stepped_at is not None

    @property
    def waits_for(self) -> set[str]:
        return {*self.launch.nodes, *(() if self.loaded else self.launch.sources)}

    def expected_step(self, longest_recent: float) -> float:
        """A new layout's steps may be longer than any before, so its first one is the guide."""
        young = self.watch.steps <= _SETTLING_STEPS
        return max(longest_recent, self.phases.get("first_step", 0.0) if young else 0.0)

    def culprit_among(self, suspects: Sequence[int]) -> int | None:
        """The first of these ranks, if they are all on one node."""
        return suspects[0] if len(set(map(self.node_of, suspects))) == 1 else None

    def node_of(self, rank: int) -> str:
        return self.launch.nodes[rank // self.workers]

    def reached(self, milestone: Milestone, now: float) -> None:
        self._reached[milestone] += 1
        if self._reached[milestone] == self.launch.layout.world_size:
            self._end_phase(_PHASES[milestone], now)

    def step_done(self, now: float) -> float | None:
        """Returns how long the step took, unless it is the first."""
        before, self.stepped_at = self.stepped_at, now
        self.watch.step_done()
        self._end_phase("first_step", now)
        return None if before is None else now - before

    def collect(self, piece: SnapshotPiece) -> list[SnapshotPiece]:
        """Returns a snapshot's pieces once they are all there."""
        pieces = self._pieces.setdefault(piece.step, [])
        pieces.append(piece)
        return self._pieces.pop(piece.step) if len(pieces) == self.launch.layout.world_size else []

    def _end_phase(self, phase: str, now: float) -> None:
        self.phases.setdefault(phase, now - self.launched_at - sum(self.phases.values()))
