"""A line of a job's log: JSON for collectors and the store, and text for people."""

import json
import re
from typing import Self

from pydantic import AwareDatetime, ValidationError

from outlast_api.redaction import redact
from outlast_api.schema import Record

LINE_BYTES = 2**15
"""No encoded line is longer."""
CUT = "[cut]"

# A secret that a cut has left half of is not recognised, so that much more goes.
_LONGEST_SECRET = 2**12
_ESCAPE = re.compile(r'\\(?:["\\bfnrt]|u00[0-9a-f]{2})')


# Built at once: two threads may log their first lines together.
class LogLine(Record, defer_build=False):
    time: AwareDatetime
    level: str = "info"
    job: str | None = None
    node: str
    """`head`, or the name of a node: on Kubernetes, that of its pod."""
    attempt: int | None = None
    rank: int | None = None
    reason: str | None = None
    """Only a head's notices have one."""
    phase: str | None = None
    """The one in which the head ended, if this is its last word."""
    suspect: str | None = None
    """The machine that a failure is held against."""
    # Last, because Kubernetes keeps only the end of a failed container's log.
    message: str

    @classmethod
    def decode(cls, line: bytes | str) -> Self | None:
        try:
            return cls.model_validate_json(line)
        except ValidationError:
            return None

    def encode(self) -> bytes:
        """Secrets go first, since escaping would hide them. A long message loses its middle."""
        message = _redacted(self.message)
        while True:
            line = self.model_copy(update={"message": message}).model_dump_json(exclude_none=True)
            if len(data := f"{line}\n".encode()) <= LINE_BYTES:
                return data
            kept = len(message) * (LINE_BYTES - _LONGEST_SECRET) // len(data) // 2
            message = f"{message[:kept]} {CUT} {message[len(message) - kept :]}"

    @property
    def source(self) -> str:
        return self.node

    @property
    def text(self) -> str:
        """The message, after its reason if it is a notice."""
        title = f"{self.phase} ({self.reason})" if self.phase else self.reason
        return f"{title}: {self.message}" if title else self.message

    def readable(self, timestamps: bool = False) -> str:
        """Each line of a message gets the label, so that none passes for another's."""
        numbers = {"attempt": self.attempt, "rank": self.rank}
        where = " ".join(f"{name} {n}" for name, n in numbers.items() if n is not None)
        parts = [
            timestamps and f"{self.time:%Y-%m-%dT%H:%M:%S.%fZ}",
            f"{self.node} |",
            where and f"[{where}]",
            self.level != "info" and self.level.upper(),
        ]
        label = " ".join(part for part in parts if isinstance(part, str) and part)
        return "\n".join(f"{label} {line}" for line in self.text.splitlines() or [""])

    def __str__(self) -> str:
        return self.readable()


def cut_short(start: str) -> str:
    """For the start of a text whose rest is lost."""
    return f"{redact(start)[:-_LONGEST_SECRET]} {CUT}"


def readable_end(log: str) -> str:
    """The text in the end of a log, which may start anywhere in a line."""
    first, *others = log.split("\n")
    if first.endswith('"}') and not LogLine.decode(first):
        rest = first.removesuffix('"}').rpartition('"message":"')[2]
        first = _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), rest)
    return "\n".join(map(_text_of, [first, *others]))


def _text_of(line: str) -> str:
    return decoded.text if (decoded := LogLine.decode(line)) else line


def _redacted(message: str) -> str:
    if len(message) <= LINE_BYTES:
        return redact(message)
    # The search for secrets is not spent on what cannot be kept.
    half = LINE_BYTES // 2
    return f"{cut_short(message[:half])} {redact(message[-half:])[_LONGEST_SECRET:]}"
