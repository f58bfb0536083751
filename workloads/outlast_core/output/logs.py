"""What a job's processes print, as numbered parts below `OUTPUT/logs/`."""

import contextlib
import heapq
import re
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Literal, NamedTuple

from outlast_api.log_lines import LogLine
from outlast_core import storage

PART_BYTES = 512 * 2**10
PARTS_STORED = 64
PARTS_IN_MEMORY = 8
HEAD = "head"
GAP = "[lines are missing here: they were too old to keep, or the store was down for too long]"

Role = Literal["head", "worker"]

_FILE = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)_([^_]+)_([^_]*)_(\d+)\.jsonl")
_LONGEST_NAME = 80


class Source(NamedTuple):
    """One start of a head or a node."""

    started: datetime
    name: str
    machine: str = ""

    @property
    def role(self) -> Role:
        return "head" if self.name == HEAD else "worker"

    def answers_to(self, node: str) -> bool:
        """By its name, the end of its pod's name, or its machine."""
        return f"-{self.name}".endswith(f"-{node}") or _plain(node) == _plain(self.machine)

    def uri(self, output: str, part: int) -> str:
        names = _plain(self.name), _plain(self.machine)
        file = "_".join([f"{self.started:%Y%m%dT%H%M%S.%fZ}", *names, f"{part:06d}.jsonl"])
        return storage.join(output, "logs", file)


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9.-]", "-", name[:_LONGEST_NAME])


class Choice(NamedTuple):
    """Which lines a reader wants."""

    node: str | None = None
    role: Role | None = None
    attempt: int | None = None
    rank: int | None = None
    since: datetime | None = None
    """Leaves out the heads and nodes that started before."""

    def has_source(self, source: Source) -> bool:
        return (
            self.role in (None, source.role)
            and (not self.node or source.answers_to(self.node))
            and (not self.since or source.started >= self.since)
        )

    def has_line(self, line: LogLine) -> bool:
        return self.attempt in (None, line.attempt) and self.rank in (None, line.rank)


EVERYTHING = Choice()


class LogWriter:
    """Takes lines without waiting for the store; `flush` runs in another thread.

    When memory or the store holds too many parts, the oldest goes, except the very first: it says
    how the process started.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._number, self._open = 0, bytearray()
        self._unwritten: dict[int, bytearray] = {}
        self._stored: list[int] = []
        self._lock = threading.Lock()

    def add(self, line: bytes) -> None:
        """Takes an encoded line."""
        with self._lock:
            if len(self._open) + len(line) > PART_BYTES:
                self._number, self._open = self._number + 1, bytearray()
            self._open += line
            self._unwritten[self._number] = self._open
            if len(self._unwritten) > PARTS_IN_MEMORY:
                del self._unwritten[min(filter(None, self._unwritten))]

    def flush(self, output: str) -> None:
        with self._lock:
            due = {number: bytes(part) for number, part in self._unwritten.items()}
        for number, content in sorted(due.items()):
            storage.write(self._source.uri(output, number), content)
            with self._lock:
                if len(self._unwritten.get(number, b"")) == len(content):
                    del self._unwritten[number]
            if number not in self._stored:
                self._stored.append(number)
        while len(self._stored) > PARTS_STORED:
            storage.remove(self._source.uri(output, self._stored[1]))
            del self._stored[1]


class StoredLogs:
    """Each `read` gives the lines that have been stored since the one before."""

    def __init__(self, output: str, choice: Choice = EVERYTHING) -> None:
        self._output, self._choice = output, choice
        self._sizes_read: dict[Source, dict[int, int]] = {}

    def sizes(self) -> dict[Source, dict[int, int]]:
        """Of the wanted sources' parts."""
        folder = storage.join(self._output, "logs")
        fs, path = storage.locate(folder)
        found: dict[Source, dict[int, int]] = {}
        with contextlib.suppress(FileNotFoundError), storage.reaching(folder):
            for entry in fs.ls(path, detail=True):
                if match := _FILE.fullmatch(entry["name"].rpartition("/")[2]):
                    source = Source(datetime.fromisoformat(match[1]), match[2], match[3])
                    found.setdefault(source, {})[int(match[4])] = entry["size"]
        return {source: parts for source, parts in found.items() if self._choice.has_source(source)}

    def read(self, tail: int | None = None) -> Iterator[LogLine]:
        """With `tail`, only that many last lines, for which only the last parts are read."""
        return in_order((self._of(*each, tail) for each in self.sizes().items()), tail)

    def _of(self, source: Source, sizes: dict[int, int], tail: int | None) -> Iterator[LogLine]:
        read = self._sizes_read.setdefault(source, {})
        due = [part for part, size in sorted(sizes.items()) if size > read.get(part, 0)]
        if tail is None:
            for part in due:
                yield from self._part(source, part)
            return
        last: list[LogLine] = []
        read |= {part: 0 for part in due if part not in read}
        for part in reversed(due):
            if len(last) < tail:
                last[:0] = self._part(source, part)
            else:
                read[part] = sizes[part]
        yield from last[max(len(last) - tail, 0) :]

    def _part(self, source: Source, part: int) -> list[LogLine]:
        read = self._sizes_read[source]
        start = read.get(part, 0)
        try:
            # A part is only ever replaced by a longer one that starts the same.
            content = storage.read(source.uri(self._output, part), start)
        except FileNotFoundError:
            return []
        read[part] = start + len(content)
        lines = list(filter(None, map(LogLine.decode, content.splitlines())))
        kept = list(filter(self._choice.has_line, lines))
        if lines and part and not start and part - 1 not in read:
            time, job = lines[0].time, lines[0].job
            kept.insert(0, LogLine(time=time, job=job, node=lines[0].node, message=GAP))
        return kept


def in_order(logs: Iterable[Iterable[LogLine]], tail: int | None = None) -> Iterator[LogLine]:
    merged = heapq.merge(*logs, key=lambda line: line.time)
    return iter(merged if tail is None else deque(merged, maxlen=tail))
