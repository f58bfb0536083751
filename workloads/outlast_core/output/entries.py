"""What the entries of an output's log can say."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator

from outlast_api.job import SPECS, JobSpec
from outlast_api.schema import Record
from outlast_api.training_spec import TrainingPhase
from outlast_core import storage
from outlast_core.data.prepared import PreparedSource
from outlast_core.planning.resolved import ResolvedJob, ResolvedTraining


class CheckpointId(NamedTuple):
    """Ordered by when the checkpoint was begun, which a rollback makes differ from its step."""

    epoch: int
    attempt: int
    step: int

    @property
    def name(self) -> str:
        return f"step-{self.step:09d}-epoch-{self.epoch}-attempt-{self.attempt}"

    @classmethod
    def parse(cls, name: str) -> CheckpointId | None:
        match = re.fullmatch(r"step-(\d+)-epoch-(\d+)-attempt-(\d+)", name)
        return cls(int(match[2]), int(match[3]), int(match[1])) if match else None

    def uri(self, output: str) -> str:
        return storage.join(output, "checkpoints", self.name)


class Parent(Record):
    """The job that `model.fromJob` named."""

    output: str
    inputs: dict[str, str] = {}
    """A digest of each thing that decided its result."""


class Creation(Record):
    kind: Literal["create"] = "create"
    job: ResolvedJob
    spec: SerializeAsAny[JobSpec]
    parent: Parent | None = None

    @field_validator("spec", mode="before")
    @classmethod
    def _as_its_kind(cls, spec: Any, info: ValidationInfo) -> Any:
        job = info.data.get("job")
        return SPECS[job.objective].model_validate(spec) if job else spec


class Claim(Record):
    kind: Literal["claim"] = "claim"
    epoch: int
    takes_notes: bool = False
    """The head of an older Outlast cannot read a `Note`, and would fail at one."""


class Commit(Record):
    kind: Literal["commit"] = "commit"
    checkpoint: CheckpointId
    retired: list[CheckpointId]
    """Whole or half-written checkpoints that may now be deleted."""
    size: int | None = None
    upload_seconds: float | None = None
    pinned: bool = False


class Rollback(Record):
    """Voids the checkpoints of `from_step` and later, and every snapshot taken so far."""

    kind: Literal["rollback"] = "rollback"
    epoch: int
    attempt: int
    from_step: int
    onset: int
    """The step at which the loss went wrong."""
    tries: int
    """Rollbacks for this trouble, with this one."""
    skipped: list[TrainingPhase]
    """All that the job skips from now on, beside what its spec says."""


class Finish(Record):
    kind: Literal["finish"] = "finish"


class Revision(Record):
    """An edit of `spec.training`. Like a rewind, it sets aside whatever it makes untrue."""

    kind: Literal["revise"] = "revise"
    given: dict[str, Any]
    """The spec's section."""
    training: ResolvedTraining
    sources: list[str]
    """The keys of the job's sources from now on, in order."""
    from_step: int
    """The first that it changes."""


class Rewind(Record):
    """Sets the later checkpoints aside, and voids every snapshot and later step."""

    kind: Literal["rewind"] = "rewind"
    checkpoint: CheckpointId


class Addition(Record):
    """Sources that are prepared for a revision to take up."""

    kind: Literal["add"] = "add"
    sources: list[PreparedSource]


class Pin(Record):
    kind: Literal["pin"] = "pin"
    checkpoints: list[CheckpointId]
    pinned: bool


class Pruning(Record):
    kind: Literal["prune"] = "prune"
    retired: list[CheckpointId]


class SaveRequest(Record):
    kind: Literal["save"] = "save"
    step: int
    """A checkpoint of this step or a later one will do."""


class ProfileRequest(Record):
    kind: Literal["profile"] = "profile"
    name: str
    steps: int
    ranks: list[int]

    def uri(self, output: str, rank: int) -> str:
        return storage.join(output, "profiles", self.name, f"rank-{rank:05d}.json.gz")


Request = SaveRequest | ProfileRequest
Note = Addition | Pin | Pruning | Request
"""What anyone may add while a head is at work. Any other entry of another's stops that head."""
Event = Creation | Claim | Commit | Rollback | Finish | Revision | Rewind | Note


class Entry(Record):
    format_version: Literal[1] = 1
    writer: str
    time: float
    event: Annotated[Event, Field(discriminator="kind")]
