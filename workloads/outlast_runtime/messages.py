"""What passes between the supervisor, the agents, their workers and the ranks."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from outlast_api.schema import Record, parsing
from outlast_core.attempt import Attempt
from outlast_core.data.prepared import PreparedData
from outlast_core.output.entries import ProfileRequest
from outlast_core.output.history import Segment
from outlast_core.output.log import CheckpointId
from outlast_core.output.manifest import Manifest
from outlast_core.planning.devices import Device
from outlast_core.policy.actions import Share, Task
from outlast_runtime.rank_messages import Exported as Exported
from outlast_runtime.rank_messages import FromRank as FromRank
from outlast_runtime.rank_messages import Pulsed as Pulsed
from outlast_runtime.rank_messages import RankFailed as RankFailed
from outlast_runtime.rank_messages import Reached as Reached
from outlast_runtime.rank_messages import Rendezvous as Rendezvous
from outlast_runtime.rank_messages import Snapshotted as Snapshotted
from outlast_runtime.rank_messages import Stepped as Stepped


class Heartbeat(Record):
    type: Literal["heartbeat"] = "heartbeat"


class Seal(Record):
    """Says that a snapshot counts."""

    snapshot: CheckpointId
    manifest: Manifest


class Rows(Record):
    """A segment of the history from line `start` on."""

    segment: Segment
    start: int
    lines: list[str]


# From the supervisor down


class Welcome(Record):
    type: Literal["welcome"] = "welcome"
    session: str
    run: str
    """Snapshots of one run are of no use to another."""
    epoch: int
    output: str
    data: PreparedData
    ray_address: str
    workers: int
    use_gpu: bool


class Start(Record):
    type: Literal["start"] = "start"
    number: int
    task: Task
    attempt: Attempt
    """The agent puts in the job's data, which may list megabytes of shards, from its `Welcome`."""
    first_rank: int
    start: CheckpointId | None


class Wish(Record):
    """For a snapshot."""

    type: Literal["wish"] = "wish"
    stop: bool


class Profile(Record):
    type: Literal["profile"] = "profile"
    request: ProfileRequest


class Abort(Record):
    type: Literal["abort"] = "abort"
    stack_of: int | None = None


class Examine(Record):
    """Also from an agent to its workers."""

    type: Literal["examine"] = "examine"
    number: int = 0
    probe: bool = False
    """Also ask NCCL which network it takes."""


class Keep(Record):
    """Of the snapshots before `before`, hold these shares alone, and what a new head needs."""

    type: Literal["keep"] = "keep"
    shares: frozenset[Share]
    before: CheckpointId
    seals: list[Seal]
    """Those that the node has not had yet."""
    history: list[Rows]
    """Every segment that may not be stored whole."""


class Copy(Record):
    type: Literal["copy"] = "copy"
    share: Share
    server: str


class Upload(Record):
    type: Literal["upload"] = "upload"
    shares: list[Share]
    uri: str


class Release(Record):
    type: Literal["release"] = "release"


# From an agent to one of its workers


class Fork(Record):
    type: Literal["fork"] = "fork"
    start: Start
    rank: int
    address: str


class Slot(Record):
    """A file that the rank may fill with its next snapshot."""

    type: Literal["slot"] = "slot"
    path: Path


# From a worker to its agent


class WorkerUp(Record):
    type: Literal["workerUp"] = "workerUp"
    device: Device
    gpu_index: int
    pid: int


class Forked(Record):
    type: Literal["forked"] = "forked"
    attempt: int
    rank: int
    pid: int


class Examined(Record):
    type: Literal["examined"] = "examined"
    number: int
    problem: str | None


# From an agent up


class Hello(Record):
    """An agent's first message, with what it holds from before."""

    type: Literal["hello"] = "hello"
    machine: str
    server: str
    """The `HOST:PORT` at which it serves snapshots."""
    shares: list[Share]
    seals: list[Seal]
    history: list[Rows]


class Probed(Record):
    """From a self-test, by way of the agent."""

    type: Literal["probed"] = "probed"
    transport: str | None


class Ready(Record):
    type: Literal["ready"] = "ready"
    device: Device


class Unfit(Record):
    """It has failed its self-test."""

    type: Literal["unfit"] = "unfit"
    why: str


class Unready(Record):
    type: Literal["unready"] = "unready"
    why: str


class Leaving(Record):
    type: Literal["leaving"] = "leaving"


class Copied(Record):
    type: Literal["copied"] = "copied"
    share: Share
    cost: float
    """Seconds taken from training."""


class CopyFailed(Record):
    type: Literal["copyFailed"] = "copyFailed"
    share: Share
    why: str
    lasting: bool


class Uploaded(Record):
    type: Literal["uploaded"] = "uploaded"
    shares: list[Share]
    cost: float


class UploadDelayed(Record):
    type: Literal["uploadDelayed"] = "uploadDelayed"
    why: str


class Missing(Record):
    """Something has deleted a file of this snapshot."""

    type: Literal["missing"] = "missing"
    snapshot: CheckpointId


class Stack(Record):
    type: Literal["stack"] = "stack"
    rank: int
    text: str


_Down = Welcome | Start | Wish | Profile | Abort | Examine | Keep | Copy | Upload | Release
_OnNode = Fork | Slot | WorkerUp | Forked | Examined
_Up = (
    Hello
    | Probed
    | Ready
    | Unfit
    | Unready
    | Leaving
    | Copied
    | CopyFailed
    | Uploaded
    | UploadDelayed
    | Missing
    | Stack
)
_OfRank = Rendezvous | Reached | Pulsed | Stepped | Snapshotted | Exported | RankFailed
Message = Heartbeat | _Down | _OnNode | _Up | _OfRank
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


def encode(message: Message) -> bytes:
    return message.model_dump_json().encode()


def encode_around(message: Message, field: str, value: str) -> bytes:
    """`value` is the JSON of a field that is long, and the same in the messages to many nodes."""
    rest = message.model_dump_json(exclude={field})
    return f'{rest.removesuffix("}")},"{field}":{value}}}'.encode()


def decode(data: bytes) -> Message:
    with parsing(len(data)):
        return _MESSAGE.validate_json(data)


def prepare() -> None:
    """Builds every schema now, which each forked child would otherwise do again."""
    pending = [Record]
    while pending:
        pending += (kind := pending.pop()).__subclasses__()
        kind.model_rebuild(raise_errors=False)
