"""The output's log: numbered entries, each created only if absent, so that a run has one writer."""

import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, SerializeAsAny, ValidationError, ValidationInfo, field_validator

from outlast_api.errors import InputError, OutlastError
from outlast_api.job import SPECS, JobSpec
from outlast_api.schema import Record
from outlast_api.training_spec import TrainingPhase
from outlast_core import storage
from outlast_core.planning.resolved import ResolvedJob


class SupersededError(OutlastError):
    """Another writer has claimed the output, so this one must stop."""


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


class Commit(Record):
    kind: Literal["commit"] = "commit"
    checkpoint: CheckpointId
    retired: list[CheckpointId]
    """Whole or half-written checkpoints that may now be deleted."""
    size: int | None = None
    upload_seconds: float | None = None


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


Event = Creation | Claim | Commit | Rollback | Finish


class Entry(Record):
    format_version: Literal[1] = 1
    writer: str
    time: float
    event: Annotated[Event, Field(discriminator="kind")]


class RunLog:
    """What the entries say, read once and then kept up to date by `append`."""

    def __init__(self, output: str, *, field: str = "spec.output", whole: bool = False) -> None:
        """An error starts with `field`, if there is one. `whole` also keeps the `entries`."""
        self.output = output
        self._where, self._whole = f"{field}: " if field else "", whole
        self.entries: list[Entry] = []
        """With those that later ones have overruled."""
        self.creation: Creation | None = None
        self.created_at = 0.0
        self.epoch = 0
        self.checkpoints: dict[CheckpointId, float] = {}
        """Those in force, oldest first, with the time of their commit."""
        self.rollback: Rollback | None = None
        """The latest."""
        self.finished = False
        self._length = 0
        self._writer = uuid.uuid4().hex
        listed = storage.names(storage.join(output, "log"))
        numbers = [int(name[:9]) for name in listed if re.fullmatch(r"\d{9}\.json", name)]
        with ThreadPoolExecutor(32) as pool:
            for entry in pool.map(self._read, range(max(numbers, default=-1) + 1)):
                self._apply(entry)

    @property
    def job(self) -> ResolvedJob:
        """With the batches that rollbacks have skipped."""
        assert self.creation
        job = self.creation.job
        phases = [*job.training.phases, *(self.rollback.skipped if self.rollback else ())]
        training = job.training.model_copy(update={"phases": phases})
        return job.model_copy(update={"training": training})

    def events[T](self, kind: type[T]) -> list[tuple[float, T]]:
        assert self._whole
        return [(each.time, each.event) for each in self.entries if isinstance(each.event, kind)]

    def times(self, kind: type) -> list[float]:
        return [at for at, _ in self.events(kind)]

    def append(self, event: Event) -> None:
        """Safe to call again after StoreUnavailableError: a try that did land counts once."""
        while True:
            entry = Entry(writer=self._writer, time=time.time(), event=event)
            if not storage.create(self._uri(self._length), entry.model_dump_json().encode()):
                entry = self._read(self._length)
            ours = entry.writer == self._writer
            # A claim takes over from a writer that is still at work, but yields to a newer claim.
            if not ours and (not isinstance(event, Claim) or isinstance(entry.event, Claim)):
                raise SupersededError(f"another run has taken over {self.output}")
            self._apply(entry)
            if ours:
                return

    def _uri(self, number: int) -> str:
        return storage.join(self.output, "log", f"{number:09d}.json")

    def _read(self, number: int) -> Entry:
        uri = self._uri(number)
        try:
            return Entry.model_validate_json(storage.read(uri))
        except FileNotFoundError:
            raise InputError(f"{self._where}{uri} is missing; restore it") from None
        except ValidationError:
            raise InputError(
                f"{self._where}{uri} is damaged, or was written by a newer Outlast"
            ) from None

    def _apply(self, entry: Entry) -> None:
        self._length += 1
        if self._whole:
            self.entries.append(entry)
        match entry.event:
            case Creation():
                self.creation, self.created_at = entry.event, entry.time
            case Claim(epoch=epoch):
                self.epoch, self.finished = epoch, False
            case Commit(checkpoint=checkpoint, retired=retired):
                self.checkpoints[checkpoint] = entry.time
                for old in retired:
                    self.checkpoints.pop(old, None)
            case Rollback(from_step=void):
                self.rollback = entry.event
                self.checkpoints = {c: at for c, at in self.checkpoints.items() if c.step < void}
            case Finish():
                self.finished = True
