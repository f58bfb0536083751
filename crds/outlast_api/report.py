"""What the supervisor and whoever starts its nodes tell each other."""

from typing import Literal

from outlast_api.schema import Record

Phase = Literal["Pending", "Running", "Recovering", "Suspended", "Succeeded", "Failed"]
ENDED: tuple[Phase, ...] = ("Suspended", "Succeeded", "Failed")
"""Phases that a supervisor never leaves."""


class ClusterView(Record):
    """The body of `POST /report`."""

    count: int
    """Nodes that the job asks for now."""
    min: int
    lost: list[str] = []
    """Nodes known to be dead, whose silence the supervisor need not wait out."""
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
    dp: int | None = None
    tp: int | None = None
    pp: int | None = None
    attempt: int = 0
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    checkpoint_step: int | None = None
    notices: list[Notice] = []
    """The latest few, oldest first."""
