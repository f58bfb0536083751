"""Takes secrets out of text that is about to be shown or stored."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel

MASK = "***"

# A shorter value would blank ordinary words and numbers.
_SHORTEST = 6
_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|CREDENTIALS?|KEY|SAS|CONNECTION_STRING)(_|$)|PASSW(OR)?D|APIKEY", re.I
)
_NAMES_A_PLACE = re.compile(r"_(FILE|PATH|DIR|URI|URL)$", re.I)
_PROSE = ("message", "why", "text")
# fsspec names a commit as in github://org:repo@main.
_NO_REPOSITORY = "(?<!github)(?<!git)"
# Each keeps its first group.
_SHAPES = [
    # Up to the last @, since people leave the one in a password unescaped.
    re.compile(rf"{_NO_REPOSITORY}(://[^\s/:@]*:)[^\s/]+(?=@)"),
    # A key in base64, such as AWS's, may hold slashes. Digits before the first are a port.
    re.compile(rf"{_NO_REPOSITORY}(://[^\s/:@]*:)(?!\d+/)[\w+/=]+(?=@)"),
    # Other schemes put a user or a container there.
    re.compile(r"(https?://)[^\s/:@]+(?=@)"),
    re.compile(
        r"([?&](?:[\w-]{0,40}(?:signature|credential|token|password|secret|key|keyid)|sig)=)"
        r"[^\s&\"'<>]+",
        re.I,
    ),
    re.compile(r"(\bBearer |\bSignature=|\bCredential=)[\w.~+/=-]{16,}"),
]


class Redactor:
    """Knows the values of an environment's credentials, and where a URI holds one."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        # Longest first, since one may hold another.
        self._secrets = sorted(set(_secrets_in(environment)), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        for shape in _SHAPES:
            text = shape.sub(rf"\1{MASK}", text)
        return text


def redact(text: str) -> str:
    """With the credentials that this process had at its first call."""
    return _own_redactor()(text)


def without_secrets[T: BaseModel](record: T) -> T:
    """Redacts the prose in a record and in those that it holds. Names and URIs must still work."""
    changes: dict[str, Any] = {}
    for name, value in record:
        if name in _PROSE and isinstance(value, str):
            changes[name] = redact(value)
        elif isinstance(value, BaseModel):
            changes[name] = without_secrets(value)
        elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
            changes[name] = list(map(without_secrets, value))
    return record.model_copy(update=changes)


@cache
def _own_redactor() -> Redactor:
    return Redactor(os.environ)


def _secrets_in(environment: Mapping[str, str]) -> Iterator[str]:
    for name, value in environment.items():
        if not _SECRET_NAME.search(name) or _NAMES_A_PLACE.search(name):
            continue
        if os.path.isabs(value) and os.path.exists(value):
            continue
        # Logs are redacted line by line.
        for line in map(str.strip, value.splitlines()):
            if len(line) >= _SHORTEST:
                yield from (line, quote(os.fsencode(line), safe=""), json.dumps(line)[1:-1])
