"""What a job's heads announced, as far as their stored logs still hold it."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from outlast_api.log_lines import LogLine
from outlast_api.redaction import redact
from outlast_core import storage
from outlast_core.output.logs import Choice, StoredLogs

_LONGEST_MESSAGE = 400
# Spares decoding the other lines. Within a message, the quotes would be escaped.
_HAS_REASON = b'"reason":'


class Notice(NamedTuple):
    time: float
    reason: str
    message: str
    warning: bool = False
    ending: str = ""
    """The phase in which the head ended, if this is its last word."""
    suspect: str = ""
    """The machine that a fault is held against."""


class Said(NamedTuple):
    notices: list[Notice]
    job_name: str | None


def read_said(output: str) -> Said:
    heads = StoredLogs(output, Choice(role="head")).sizes()
    parts = [head.uri(output, part) for head, sizes in heads.items() for part in sizes]
    with ThreadPoolExecutor(32) as pool:
        lines = [line for found in pool.map(_notices_in, parts) for line in found]
    # A job of another name may have taken the output over.
    name = max(lines, key=lambda line: line.time).job if lines else None
    return Said(sorted(map(_notice, lines)), name and redact(name))


def _notices_in(uri: str) -> list[LogLine]:
    try:
        content = storage.read(uri)
    except FileNotFoundError:
        # A running head deletes its oldest parts.
        return []
    lines = (LogLine.decode(line) for line in content.split(b"\n") if _HAS_REASON in line)
    # The last word of a replaced head comes amid those of the new one, and ends nothing.
    return [line for line in lines if line and line.reason and line.reason != "Superseded"]


def _notice(line: LogLine) -> Notice:
    assert line.reason
    # Before it is cut, since half a secret is not recognised.
    text = redact(line.message).partition("\n")[0]
    text = text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}…"
    warning = line.level == "warning"
    return Notice(
        line.time.timestamp(), line.reason, text, warning, line.phase or "", line.suspect or ""
    )
