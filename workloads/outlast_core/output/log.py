"""The output's log: numbered entries, each created only if absent, so that a run has one writer."""

import re
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from pydantic import ValidationError

from outlast_api.errors import InputError, OutlastError
from outlast_api.job import JobSpec
from outlast_api.training_spec import TrainingPhase
from outlast_core import storage
from outlast_core.data.prepared import PreparedSource
from outlast_core.output.entries import (
    Addition,
    Entry,
    Event,
    Note,
    Pin,
    ProfileRequest,
    Pruning,
    Request,
    Revision,
    Rewind,
    SaveRequest,
)
from outlast_core.output.entries import CheckpointId as CheckpointId
from outlast_core.output.entries import Claim as Claim
from outlast_core.output.entries import Commit as Commit
from outlast_core.output.entries import Creation as Creation
from outlast_core.output.entries import Finish as Finish
from outlast_core.output.entries import Rollback as Rollback
from outlast_core.output.history import Cut
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.planning.source_keys import with_keys


class SupersededError(OutlastError):
    """Another writer has claimed the output, so this one must stop."""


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
        self.set_aside: dict[CheckpointId, float] = {}
        """Those of lines that the job has left. Only a user deletes them."""
        self._committed_under: dict[CheckpointId, tuple[ResolvedJob, list[TrainingPhase]]] = {}
        self.pinned: set[CheckpointId] = set()
        self.pruned: list[CheckpointId] = []
        self.first_saved_step: int | None = None
        self.rollback: Rollback | None = None
        """The latest, unless the job was taken back to before it."""
        self.skipped: list[TrainingPhase] = []
        """By rollbacks."""
        self.cuts: list[Cut] = []
        self.returns: list[int] = []
        """The steps of the checkpoints that rewinds and edits have gone back to."""
        self.added: dict[str, PreparedSource] = {}
        """By key."""
        self.requests: list[Request] = []
        """Since the latest claim."""
        self.takes_notes = True
        self._current: tuple[JobSpec, ResolvedJob] | None = None
        self.finished = False
        self._length = 0
        self._rival: Event | None = None
        self._writer = uuid.uuid4().hex
        listed = storage.names(storage.join(output, "log"))
        numbers = [int(name[:9]) for name in listed if re.fullmatch(r"\d{9}\.json", name)]
        with ThreadPoolExecutor(32) as pool:
            for entry in pool.map(self._read, range(max(numbers, default=-1) + 1)):
                self._apply(entry)

    @property
    def spec(self) -> JobSpec:
        """With the latest `training`."""
        assert self._current
        return self._current[0]

    @property
    def course(self) -> ResolvedJob:
        """What `spec` comes to."""
        assert self._current
        return self._current[1]

    @property
    def job(self) -> ResolvedJob:
        """With the batches that rollbacks have skipped."""
        return self.course.skipping(self.skipped)

    def job_of(self, checkpoint: CheckpointId) -> ResolvedJob:
        """One that took the checkpoint's steps, which `job` need not if that is set aside."""
        if checkpoint in self.checkpoints:
            return self.job
        course, skipped = self._committed_under[checkpoint]
        return course.skipping(skipped)

    @property
    def saved_step(self) -> int:
        """That of the newest checkpoint, or 0."""
        return max(self.checkpoints).step if self.checkpoints else 0

    def events[T](self, kind: type[T]) -> list[tuple[float, T]]:
        assert self._whole
        return [(each.time, each.event) for each in self.entries if isinstance(each.event, kind)]

    def times(self, kind: type) -> list[float]:
        return [at for at, _ in self.events(kind)]

    def append(self, event: Event) -> None:
        """Safe to call again after StoreUnavailableError: a try that did land counts once."""
        self.append_decided(lambda: event)

    def append_decided[Decided: Event](self, decide: Callable[[], Decided]) -> Decided:
        """Decides anew after each entry that another got in first. Returns what was written."""
        while True:
            event = decide()
            if self._rival and _yields(event, self._rival):
                raise self._superseded(self._rival)
            entry = Entry(writer=self._writer, time=time.time(), event=event)
            if not storage.create(self._uri(self._length), entry.model_dump_json().encode()):
                entry = self._read(self._length)
            if entry.writer != self._writer and _yields(event, entry.event):
                raise self._superseded(entry.event)
            if isinstance(event, Addition) and isinstance(entry.event, Claim | Revision):
                # The edit that these sources are for was checked against an older course.
                self._rival = entry.event
            self._apply(entry)
            if entry.writer == self._writer and isinstance(entry.event, type(event)):
                return entry.event

    def catch_up(self, claimed: bool = False) -> None:
        """Reads what others have added. For one who has `claimed`, that must be notes alone."""
        while True:
            try:
                entry = self._parse(self._length)
            except FileNotFoundError:
                return
            if claimed and not isinstance(entry.event, Note):
                raise self._superseded(entry.event)
            self._apply(entry)

    def _superseded(self, by: Event) -> SupersededError:
        if isinstance(by, Rewind):
            return SupersededError(f"{self.output} was rewound to step {by.checkpoint.step}")
        return SupersededError(f"another run has taken over {self.output}")

    def _uri(self, number: int) -> str:
        return storage.join(self.output, "log", f"{number:09d}.json")

    def _read(self, number: int) -> Entry:
        try:
            return self._parse(number)
        except FileNotFoundError:
            raise InputError(f"{self._where}{self._uri(number)} is missing; restore it") from None

    def _parse(self, number: int) -> Entry:
        uri = self._uri(number)
        try:
            return Entry.model_validate_json(storage.read(uri))
        except ValidationError:
            raise InputError(
                f"{self._where}{uri} is damaged, or was written by a newer Outlast"
            ) from None

    def _apply(self, entry: Entry) -> None:
        self._length += 1
        if self._whole:
            self.entries.append(entry)
        match event := entry.event:
            case Creation(spec=spec, job=job):
                self.creation, self.created_at = event, entry.time
                self._current = spec, job.model_copy(update={"data": with_keys(job.data, spec)})
            case Claim():
                self.epoch, self.finished = event.epoch, False
                self.requests, self.takes_notes = [], event.takes_notes
            case Commit(checkpoint=checkpoint):
                self.checkpoints[checkpoint] = entry.time
                if self._current:
                    self._committed_under[checkpoint] = self.course, self.skipped
                self.pinned |= {checkpoint} if event.pinned else set()
                self.first_saved_step = self.first_saved_step or checkpoint.step
                self._forget(event.retired)
            case Rollback():
                self.rollback, self.skipped = event, event.skipped
                void = [c for c in self.checkpoints if c.step >= event.from_step]
                self._forget([c for c in void if c not in self.pinned])
                self._put_aside([c for c in void if c in self.pinned])
            case Finish():
                self.finished = True
            case Revision():
                self._revise(event)
                goes_back = event.from_step <= self.saved_step
                self._cut_after(event.from_step - 1)
                self.returns += [self.saved_step] * goes_back
            case Rewind(checkpoint=checkpoint):
                self.finished = False
                self._put_aside([c for c in self.checkpoints if c > checkpoint])
                self._cut_after(checkpoint.step)
                self.returns.append(checkpoint.step)
            case Addition():
                self.added |= {source.key: source for source in event.sources}
            case Pin(checkpoints=named):
                self.pinned = self.pinned | {*named} if event.pinned else self.pinned - {*named}
            case Pruning():
                self.pruned += event.retired
                self._forget(event.retired)
            case SaveRequest() | ProfileRequest():
                self.requests.append(event)

    def _forget(self, checkpoints: list[CheckpointId]) -> None:
        for checkpoint in checkpoints:
            self.checkpoints.pop(checkpoint, None)
            self.set_aside.pop(checkpoint, None)

    def _put_aside(self, checkpoints: list[CheckpointId]) -> None:
        self.set_aside |= {each: self.checkpoints.pop(each) for each in checkpoints}

    def _cut_after(self, step: int) -> None:
        self.cuts.append(Cut(self.epoch, step))
        self.returns = [each for each in self.returns if each <= step]
        self._put_aside([c for c in self.checkpoints if c.step > step])
        self.skipped = [phase for phase in self.skipped if phase.from_step <= step]
        last = self.rollback
        if last and (max(last.onset, last.from_step) > step or last.skipped != self.skipped):
            self.rollback = None

    def _revise(self, revision: Revision) -> None:
        spec, job = self.spec, self.course
        given = type(spec.training).model_validate(revision.given)
        known = self.added | {source.key: source for source in job.data.sources}
        data = job.data.model_copy(update={"sources": [known[key] for key in revision.sources]})
        job = job.model_copy(update={"data": data, "training": revision.training})
        self._current = spec.model_copy(update={"training": given}), job


def _yields(ours: Event, theirs: Event) -> bool:
    """A new head takes over from one that is still at work, but yields to a newer one."""
    if isinstance(ours, Note | Rewind) or isinstance(theirs, Note):
        return False
    return not isinstance(ours, Claim | Revision) or isinstance(theirs, Claim | Revision)
