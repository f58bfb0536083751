"""The run's steps, as files of JSON lines that never need an append."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.attempt import StepResult
from outlast_core.planning.layout import Layout

SEGMENT_STEPS = 500


class Segment(NamedTuple):
    epoch: int
    attempt: int
    first_step: int

    def uri(self, output: str) -> str:
        name = f"epoch-{self.epoch}-attempt-{self.attempt}-from-{self.first_step:09d}.jsonl"
        return storage.join(output, "history", name)


class Cut(NamedTuple):
    """What the heads up to this epoch took after this step no longer counts."""

    epoch: int
    step: int

    def mark(self, output: str) -> None:
        """The log has it too, but a reader of the history need not read that."""
        storage.write(storage.join(output, "history", "epoch-{}-cut-after-{}".format(*self)), b"")

    def voids(self, epoch: int, step: int) -> bool:
        return epoch <= self.epoch and step > self.step


def segments(output: str) -> list[Segment]:
    return _segments_among(storage.names(storage.join(output, "history")))


def _segments_among(names: list[str]) -> list[Segment]:
    matches = (re.fullmatch(r"epoch-(\d+)-attempt-(\d+)-from-(\d+)\.jsonl", n) for n in names)
    return sorted(Segment(*map(int, match.groups())) for match in matches if match)


def read_history(output: str, since: int = 0, cuts: Sequence[Cut] = ()) -> list[dict[str, Any]]:
    """The steps in force: each as its latest attempt took it, up to where the last one stands.

    Steps before `since` may be left out. `cuts` count even if they are not marked yet.
    """
    names = storage.names(storage.join(output, "history"))
    marks = filter(None, (re.fullmatch(r"epoch-(\d+)-cut-after-(\d+)", name) for name in names))
    cuts, listed = [*cuts, *(Cut(int(m[1]), int(m[2])) for m in marks)], _segments_among(names)
    listed = listed[max((i for i, s in enumerate(listed) if s.first_step <= since), default=0) :]
    rows = [
        row
        for segment, part in read_segments(output, listed, json.loads)
        for row in part
        if not any(cut.voids(segment.epoch, row["step"]) for cut in cuts)
    ]
    return [rows[index] for index in in_force([row["step"] for row in rows])]


def read_segments[T](
    output: str, listed: Sequence[Segment], parse: Callable[[bytes], T]
) -> Iterator[tuple[Segment, list[T]]]:
    """Each with its parsed lines. `parse` raises ValueError for a damaged one."""
    uris = [segment.uri(output) for segment in listed]
    with ThreadPoolExecutor(32) as pool:
        for segment, uri, content in zip(listed, uris, pool.map(storage.read, uris), strict=True):
            rows = []
            try:
                for line in content.splitlines():
                    rows.append(parse(line))
            except ValueError:
                raise InputError(f"{uri}, line {len(rows) + 1}: is damaged") from None
            yield segment, rows


def in_force(taken: Sequence[int]) -> list[int]:
    """Given the numbers of all steps in the order taken, the indices of those in force."""
    latest = {step: index for index, step in enumerate(taken)}
    return [latest[step] for step in sorted(latest) if step <= taken[-1]]


class HistoryWriter:
    """Takes steps without waiting for the store; `flush` may run in another thread."""

    def __init__(self, output: str, epoch: int) -> None:
        self._output = output
        self._epoch = epoch
        self._open: tuple[Segment, list[str]] | None = None
        self._unwritten: dict[Segment, list[str]] = {}
        self._adopted: dict[Segment, int] = {}
        self._state_lock = threading.Lock()
        self._flush_lock = threading.Lock()

    def add(self, result: StepResult, attempt: int, nodes: int, layout: Layout) -> None:
        place = {"attempt": attempt, "nodes": nodes, "dp": layout.dp, "tp": layout.tp}
        kept = result.model_dump(exclude_none=True, exclude={"details"})
        line = json.dumps(kept | place | {"pp": layout.pp})
        with self._state_lock:
            current = self._open
            if not current or current[0].attempt != attempt or len(current[1]) == SEGMENT_STEPS:
                current = self._open = Segment(self._epoch, attempt, result.step), []
            segment, lines = current
            lines.append(line + "\n")
            self._unwritten[segment] = lines

    def backlog(self) -> dict[Segment, list[str]]:
        """The segments that may yet change in the store. Their lines only ever grow."""
        with self._state_lock:
            return self._unwritten | dict([self._open] if self._open else [])

    def adopt(self, segment: Segment, lines: list[str]) -> None:
        """Takes over lines from the backlog of a writer that has died."""
        with self._state_lock:
            if len(lines) > self._adopted.get(segment, 0):
                self._adopted[segment] = len(lines)
                self._unwritten[segment] = lines

    def flush(self) -> None:
        with self._flush_lock:
            with self._state_lock:
                due = {segment: list(lines) for segment, lines in self._unwritten.items()}
            for segment, lines in sorted(due.items()):
                storage.write(segment.uri(self._output), "".join(lines).encode())
                with self._state_lock:
                    if len(self._unwritten[segment]) == len(lines):
                        del self._unwritten[segment]
