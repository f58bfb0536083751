"""A stage is steps of tasks. Each finished task leaves a receipt, from which a new run goes on."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json, to_jsonable_python

from outlast_api.errors import InputError, OutlastError
from outlast_core import storage
from outlast_core.data import files
from outlast_corpus.stages.claim import WORK, Claim, digest, remove_all, results_in, take
from outlast_corpus.stages.inputs import Input
from outlast_corpus.stages.workers import Workers

_PAUSES = (1, 4, 15, 40)


@dataclass(frozen=True)
class Session:
    """How stages run. None of it changes a result."""

    workers: Workers
    progress: Callable[[str, int, int], None] = lambda *_: None
    """Takes a step's label, how much of it is done, and how much there is."""
    overwrite: bool = False
    before_change: Callable[[], None] = lambda: None
    """Called when a stage has work to do."""


class Stage:
    def __init__(
        self,
        command: str,
        inputs: list[Input],
        output: str,
        settings: dict[str, Any],
        session: Session,
        other_inputs: Iterable[Input] = (),
    ) -> None:
        self.inputs, self.output, self.session = inputs, output, session
        every = [*inputs, *other_inputs]
        wanted = Claim(
            command=command,
            settings=settings,
            inputs=digest([each.identity() for each in every]),
            folders=list(dict.fromkeys(each.folder for each in inputs)),
        )
        reads = (uri for each in every for uri in each.files)
        self._claim = take(output, wanted, reads, session.overwrite)
        self.work = storage.join(output, WORK, self._claim.key)

    def complete[T](self, steps: Callable[[], T], kind: type[T]) -> T:
        """The report of `steps`, which are left out if an earlier run has finished them."""
        if self._claim.results is None:
            self.session.before_change()
            try:
                report = to_jsonable_python(steps())
            except InputError:
                self._claim.model_copy(update={"failed": True}).save(self.output)
                raise
            done = {"results": self.results(), "report": report, "failed": False}
            self._claim = self._claim.model_copy(update=done)
            self._claim.save(self.output)
        storage.remove_drafts(self.output)
        remove_all(self.output, [WORK])
        return TypeAdapter(kind).validate_python(self._claim.report)

    def step[T](self, label: str, tasks: Sequence[Callable[[], T]], kind: type[T]) -> list[T]:
        """The tasks' results. The same run must give the same tasks under a label."""
        folder = storage.join(self.work, "receipts", digest(label))
        done = [name for name in storage.names(folder) if name.isdecimal()]
        with ThreadPoolExecutor(files.CONCURRENT_READS) as pool:
            found = pool.map(storage.read, (storage.join(folder, name) for name in done))
            receipts = dict(zip(map(int, done), found, strict=True))
        left = [number for number in range(len(tasks)) if number not in receipts]
        calls = [partial(_perform, tasks[n], storage.join(folder, str(n))) for n in left]
        self.show(label, len(receipts), len(tasks))
        for index, receipt in self.session.workers.run(calls):
            receipts[left[index]] = receipt
            self.show(label, len(receipts), len(tasks))
        parse = TypeAdapter(kind).validate_json
        return [parse(receipts[number]) for number in range(len(tasks))]

    def results(self) -> list[str]:
        return results_in(self.output, self._claim)

    def show(self, label: str, done: int, total: int) -> None:
        if total:
            self.session.progress(f"{self._claim.command}: {label}", done, total)


def _perform(task: Callable[[], object], uri: str) -> bytes:
    pauses = iter(_PAUSES)
    while True:
        try:
            receipt = to_json(task())
            storage.write(uri, receipt)
            return receipt
        except FileNotFoundError as error:
            raise OutlastError(
                f"{error.filename or error} is gone. Every worker must see the same files, and "
                "only one command may use an output at a time"
            ) from None
        except storage.StoreUnavailableError as error:
            if error.refused or storage.is_local(uri) or not (pause := next(pauses, 0)):
                raise
            time.sleep(pause)
