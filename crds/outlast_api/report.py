"""What the supervisor and whoever starts its nodes tell each other."""

from typing import Literal

from outlast_api.schema import Record

Phase = Literal["Pending", "Running", "Recovering", "Suspended", "Succeeded", "Failed"]
ENDED: tuple[Phase, ...] = ("Suspended", "Succeeded", "Failed")
"""Phases that a supervisor never leaves."""


class Quarantine(Record):
    """A machine that the job keeps off."""

    machine: str
    """The name of the Node."""
    why: str
    """What it did."""
    until: int
    """The Unix time at which the job may use it again."""


class Trouble(Record):
    reason: str
    message: str


class RecordCounts(Record):
    """What became of the records in a fine-tuning job's data."""

    samples: int
    """Conversations or pairs in one epoch."""
    dropped: dict[str, int] = {}
    """Training and validation records that give no sample, by reason."""
    cut: dict[str, int] = {}
    """Those cut by the sequence length or the template, by reason."""

    def __str__(self) -> str:
        parts = [f"{self.samples:,} training samples"]
        for what, counts in ("dropped", self.dropped), ("cut", self.cut):
            reasons = ", ".join(f"{reason} {count:,}" for reason, count in counts.items())
            parts += [f"{sum(counts.values()):,} {what} ({reasons})"] if counts else []
        return "; ".join(parts)


class ClusterView(Record):
    """The body of `POST /report`."""

    count: int
    """Nodes that the job is to train on now. Any others are spares."""
    min: int
    lost: list[str] = []
    """Nodes known to be dead, whose silence the supervisor need not wait out."""
    quarantined: list[Quarantine] = []
    """As last reported. A new supervisor takes them over from the first view that it gets."""
    places: dict[str, list[str]] = {}
    """Where each machine is, from the widest domain to the narrowest, such as zone and rack. All
    lists have one length, with "" for a domain that is not known."""
    suspend: bool = False
    """Save, and end as Suspended."""


class Notice(Record):
    """Something that happened, for the terminal or a Kubernetes event."""

    number: int
    """Rises by one within a report's `session`."""
    reason: str
    message: str
    warning: bool = False


class Report(Record):
    """The answer to `POST /report`."""

    session: str
    """Differs for each start of a supervisor."""
    phase: Phase
    reason: str
    """One CamelCase word, such as PreparingData, WaitingForNodes, Training or InvalidInput."""
    message: str = ""
    nodes: list[str] = []
    """The nodes that train now."""
    connected: list[str] = []
    """Every node that the supervisor hears from."""
    quarantined: list[Quarantine] = []
    """All that are in force. One may be lifted early, when the job cannot go on without it."""
    nodes_unneeded: bool = False
    """The job has long had too few nodes to train, and its state is stored, so they may go."""
    nodes_needed: int | None = None
    """While the job waits for nodes, the fewest that it can train on, if that is known."""
    transport: str | None = None
    """What the collectives between nodes go through, such as NCCL/IB, NCCL/Socket or gloo."""
    seconds_left: float | None = None
    """Of training, at the present speed."""
    dp: int | None = None
    tp: int | None = None
    pp: int | None = None
    attempt: int = 0
    step: int = 0
    steps: int | None = None
    reference_pairs: int = 0
    """How many pairs of DPO's reference are stored: its progress before the first step."""
    parameters: int | None = None
    records: RecordCounts | None = None
    loss: float | None = None
    validation_loss: float | None = None
    reward_margin: float | None = None
    reward_accuracy: float | None = None
    tokens_per_second: float | None = None
    checkpoint_step: int | None = None
    saves_behind: Trouble | None = None
    """Why checkpoints do not keep up with maxInterval: StoreUnavailable or UploadsSlow."""
    notices: list[Notice] = []
    """The latest few, oldest first."""
