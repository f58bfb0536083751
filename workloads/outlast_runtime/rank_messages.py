"""What a rank sends up, by way of its worker and its agent."""

from typing import Literal

from outlast_api.schema import Record
from outlast_core.attempt import Milestone, SnapshotPiece, StepResult
from outlast_core.policy.failures import Cause
from outlast_core.policy.health import Pulse


class FromRank(Record):
    attempt: int
    rank: int


class Rendezvous(FromRank):
    """Where rank 0 listens. The supervisor passes it on to the other ranks."""

    type: Literal["rendezvous"] = "rendezvous"
    address: str
    port: int


class Reached(FromRank):
    type: Literal["reached"] = "reached"
    milestone: Milestone


class Pulsed(FromRank):
    type: Literal["pulsed"] = "pulsed"
    pulse: Pulse


class Stepped(FromRank):
    type: Literal["stepped"] = "stepped"
    result: StepResult


class Snapshotted(FromRank):
    type: Literal["snapshotted"] = "snapshotted"
    piece: SnapshotPiece


class Exported(FromRank):
    type: Literal["exported"] = "exported"


class RankFailed(FromRank):
    type: Literal["rankFailed"] = "rankFailed"
    cause: Cause
    message: str
    suspects: tuple[int, ...] = ()
    step: int = 0
