"""What passes between the supervisor, the agents, their workers and the ranks."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from outlast_api.schema import Record
from outlast_core.attempt import Attempt, SnapshotPiece, StepResult, Wishes
from outlast_core.output.log import CheckpointId
from outlast_core.planning.devices import Device
from outlast_core.policy.actions import Task
from outlast_core.policy.failures import Cause

HEARTBEAT_SECONDS = 1.0


class Heartbeat(Record):
    type: Literal["heartbeat"] = "heartbeat"


# From the supervisor down


class Welcome(Record):
    type: Literal["welcome"] = "welcome"
    session: str
    epoch: int
    ray_address: str
    workers: int
    use_gpu: bool


class Start(Record):
    type: Literal["start"] = "start"
    number: int
    task: Task
    attempt: Attempt
    first_rank: int


class Wish(Record):
    type: Literal["wish"] = "wish"
    wishes: Wishes


class Abort(Record):
    type: Literal["abort"] = "abort"


class Upload(Record):
    type: Literal["upload"] = "upload"
    checkpoint: CheckpointId
    uri: str


class Release(Record):
    type: Literal["release"] = "release"


class Fork(Record):
    """From an agent to one of its workers."""

    type: Literal["fork"] = "fork"
    start: Start
    rank: int
    address: str
    snapshot_folder: Path


# From an agent up


class Ready(Record):
    """Also a worker's first message to its agent."""

    type: Literal["ready"] = "ready"
    device: Device
    gpu_index: int = 0


class Unready(Record):
    type: Literal["unready"] = "unready"
    why: str


class Leaving(Record):
    type: Literal["leaving"] = "leaving"


class Uploaded(Record):
    type: Literal["uploaded"] = "uploaded"
    checkpoint: CheckpointId


class UploadDelayed(Record):
    type: Literal["uploadDelayed"] = "uploadDelayed"
    why: str


# From a rank up


class Rendezvous(Record):
    """Where rank 0 listens. The supervisor passes it on to the other ranks."""

    type: Literal["rendezvous"] = "rendezvous"
    attempt: int
    address: str
    port: int


class Stepped(Record):
    type: Literal["stepped"] = "stepped"
    attempt: int
    result: StepResult


class Snapshotted(Record):
    type: Literal["snapshotted"] = "snapshotted"
    attempt: int
    piece: SnapshotPiece


class Exported(Record):
    type: Literal["exported"] = "exported"
    attempt: int
    rank: int


class RankFailed(Record):
    type: Literal["rankFailed"] = "rankFailed"
    attempt: int
    rank: int
    cause: Cause
    message: str


Message = (
    Heartbeat
    | Welcome
    | Start
    | Wish
    | Abort
    | Upload
    | Release
    | Fork
    | Ready
    | Unready
    | Leaving
    | Uploaded
    | UploadDelayed
    | Rendezvous
    | Stepped
    | Snapshotted
    | Exported
    | RankFailed
)
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


def encode(message: Message) -> bytes:
    return message.model_dump_json().encode()


def decode(data: bytes) -> Message:
    return _MESSAGE.validate_json(data)
