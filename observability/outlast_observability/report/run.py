"""All that a report reads from one output."""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
from numpy.typing import NDArray

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.output.log import Claim, Entry, Rollback, RunLog
from outlast_core.output.logs import Source, StoredLogs
from outlast_observability.report.notices import Notice, read_notices
from outlast_observability.report.steps import Steps, attempts_in, in_force, read_steps


class WholeLog(RunLog):
    """Also keeps the entries that later ones have overruled."""

    def __init__(self, output: str) -> None:
        self.entries: list[Entry] = []
        super().__init__(output)

    @override
    def _apply(self, entry: Entry) -> None:
        self.entries.append(entry)
        super()._apply(entry)

    def events[T](self, kind: type[T]) -> list[tuple[float, T]]:
        return [(each.time, each.event) for each in self.entries if isinstance(each.event, kind)]

    def times(self, kind: type) -> list[float]:
        return [at for at, _ in self.events(kind)]


@dataclass(frozen=True)
class Run:
    log: WholeLog
    taken: Steps
    """By all attempts."""
    notices: list[Notice]
    sources: list[Source]
    """Each start of a head or a node that has left a log, oldest first."""

    @cached_property
    def kept(self) -> NDArray[np.bool]:
        """Which of `taken` are in force."""
        return in_force(self.taken)

    @cached_property
    def steps(self) -> Steps:
        return self.taken[self.kept]

    @cached_property
    def rolled_back(self) -> NDArray[np.bool]:
        """Which of `taken` a rollback has voided, and a later attempt has left behind."""
        marks = np.zeros(len(self.taken), bool)
        for _, entry in self.log.events(Rollback):
            ours = (self.taken["epoch"] == entry.epoch) & (self.taken["attempt"] == entry.attempt)
            marks |= ours & (self.taken["step"] >= entry.from_step)
        return marks & ~self.kept

    @cached_property
    def attempts(self) -> list[slice]:
        """Of `taken`. One that took no step leaves no trace there."""
        return attempts_in(self.taken)

    @property
    def ending(self) -> Notice | None:
        """The last word of the newest head."""
        claimed = max(self.log.times(Claim), default=0.0)
        endings = (each for each in reversed(self.notices) if each.ending)
        return next((each for each in endings if each.time >= claimed), None)

    def machine_of(self, node: str, time: float) -> str:
        """Where a node ran then. A pod's name can come back on another machine."""
        starts = (s for s in reversed(self.sources) if s.started.timestamp() <= time)
        return next((s.machine for s in starts if s.name == node), "") or node


def read_run(output: str) -> Run:
    if why := _why_no_output(output):
        raise InputError(f"{output} is not a job's output: {why}")
    # A running job goes on meanwhile. In this order, whatever explains a step is read after it.
    taken = read_steps(output)
    try:
        log = WholeLog(output)
    except InputError as error:
        raise InputError(str(error).removeprefix("spec.output: ")) from None
    if not log.creation:
        raise InputError(f"{output} is not a job's output: its log/ describes no job")
    if log.finished:
        # It may have finished just now.
        taken = taken if _reaches(taken, log.job.training.steps) else read_steps(output)
    stored = StoredLogs(output).sizes()
    return Run(log, taken, read_notices(output, stored), sorted(stored))


def _why_no_output(output: str) -> str | None:
    files, path = storage.locate(output)
    with storage.reaching(output):
        if storage.is_local(output) and files.isfile(path):
            return "it is a file"
        if storage.names(storage.join(output, "log")):
            return None
        return "it has no log/" if files.exists(path) else "it does not exist"


def _reaches(taken: Steps, step: int) -> bool:
    return bool(len(taken) and taken["step"][-1] == step)
