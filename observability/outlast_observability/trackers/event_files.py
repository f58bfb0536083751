"""`OUTPUT/tensorboard/`: files that only ever grow, in the order of their names."""

import re
from collections.abc import Sequence
from pathlib import Path

from outlast_api.report import Phase
from outlast_core import storage
from outlast_observability.trackers.points import Point, Position

# TensorBoard's fast loader keeps every file open, so they must be few.
LOCAL_FILE_BYTES = 4 * 2**20
# Such a file is written again as it grows.
REMOTE_FILE_BYTES = 512 * 2**10

# The epoch of the head that writes the file, then the position of its first step.
_NAME = "events.out.tfevents.{:06d}.{:06d}.{:06d}.{:010d}"
_PATTERN = re.compile(r"events\.out\.tfevents\.\d+\.(\d+)\.(\d+)\.(\d+)")


class EventFiles:
    def __init__(self, output: str, epoch: int) -> None:
        self._folder, self._epoch = storage.join(output, "tensorboard"), epoch
        self._local = storage.is_local(output)
        self._uri = ""
        self._content = bytearray()
        self._stored = 0
        self._next: Position | None = None

    def open(self) -> Position:
        # Here, so that a new head does not wait for TensorBoard's import.
        from outlast_observability.trackers.event_format import OPENING_RECORDS, whole_records

        names = filter(None, map(_PATTERN.fullmatch, reversed(storage.names(self._folder))))
        if not (newest := next(names, None)):
            return Position()
        epoch, attempt, first_step = map(int, newest.groups())
        records = whole_records(storage.read(storage.join(self._folder, newest[0])))
        steps = max(records - OPENING_RECORDS, 0)
        return Position(epoch, attempt, first_step + steps - 1)

    def send(self, points: Sequence[Point]) -> None:
        from outlast_observability.trackers.event_format import opening, scalars

        limit = LOCAL_FILE_BYTES if self._local else REMOTE_FILE_BYTES
        for position, time, values in points:
            if position != self._next or len(self._content) >= limit:
                # First, since TensorBoard never returns to a file once a later one exists.
                self._store()
                self._uri = storage.join(self._folder, _NAME.format(self._epoch, *position))
                self._content = bytearray(opening(position.step, time))
                self._stored = 0
            self._content += scalars(position.step, time, values)
            self._next = position._replace(step=position.step + 1)
        self._store()

    def finish(self, phase: Phase) -> None:
        """What was sent is stored already."""

    def close(self) -> None:
        self._content, self._stored, self._next = bytearray(), 0, None

    def _store(self) -> None:
        if len(self._content) == self._stored:
            return
        if self._local:
            self._append()
        else:
            storage.write(self._uri, bytes(self._content))
        self._stored = len(self._content)

    def _append(self) -> None:
        """In place: the fast loader would go on reading a file that a rename had replaced."""
        path = Path(storage.locate(self._uri)[1])
        with storage.reaching(self._uri):
            path.parent.mkdir(exist_ok=True)
            with path.open("r+b" if self._stored else "wb") as file:
                file.seek(self._stored)
                file.write(self._content[self._stored :])
