"""What a job's heads announced, as far as their stored logs still hold it."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import NamedTuple

from outlast_api.redaction import redact
from outlast_core import storage
from outlast_core.output.logs import Source

_LONGEST_MESSAGE = 400
# After the two times: "WARNING NodeLost: lost …", or a head's last word, "INFO Failed (Why): …".
_LINE = re.compile(
    rb"\n(\S+Z) [\d-]+ [\d:,]+ (INFO|WARNING) "
    rb"(?:(Succeeded|Suspended|Failed) \((\w+)\)|([A-Z][A-Za-z]+)): (.*)"
)


class Notice(NamedTuple):
    time: float
    reason: str
    message: str
    warning: bool = False
    ending: str = ""
    """The phase in which the head ended, if this is its last word."""


def read_notices(output: str, stored: Mapping[Source, Iterable[int]]) -> list[Notice]:
    heads = [source for source in stored if source.role == "head"]
    parts = [head.uri(output, part) for head in heads for part in stored[head]]
    with ThreadPoolExecutor(32) as pool:
        return sorted(notice for found in pool.map(_notices_in, parts) for notice in found)


def _notices_in(uri: str) -> list[Notice]:
    try:
        content = storage.read(uri)
    except FileNotFoundError:
        # A running head deletes its oldest parts.
        return []
    found = []
    for match in _LINE.finditer(b"\n" + content):
        stamp, level, ending, why, reason, text = (
            group.decode(errors="replace") for group in match.groups(b"")
        )
        if why == "Superseded":
            # The last word of a replaced head comes amid those of the new one, and ends nothing.
            continue
        # Before it is cut, since half a secret is not recognised.
        text = redact(text)
        text = text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}…"
        with contextlib.suppress(ValueError):
            at = datetime.fromisoformat(stamp).timestamp()
            found.append(Notice(at, reason or why, text, level == "WARNING", ending))
    return found
