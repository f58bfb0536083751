"""Token counts such as `2T` and durations such as `5m`."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

TOKENS_PATTERN = r"^([0-9]+(\.[0-9]+)?)([KMBT]?)$"
DURATION_PATTERN = r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$"

TOKEN_UNITS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
MAX_TOKENS = 10**16

_MAX_LENGTH = 64
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def _match(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, text) if len(text) <= _MAX_LENGTH else None


def parse_tokens(given: Any) -> int:
    match = _match(TOKENS_PATTERN, f"{given:f}" if isinstance(given, float) else str(given))
    if not match:
        raise ValueError(f"expected a count such as 500000, 300M, 1.5B or 2T, not {given!r:.80}")
    tokens = Decimal(match[1]) * TOKEN_UNITS[match[3]]
    if tokens != int(tokens):
        raise ValueError(f"{given} is not a whole number of tokens; is its K, M, B or T missing?")
    return int(tokens)


def parse_seconds(duration: str) -> float:
    parts = re.findall(r"([0-9.]+)([a-z]+)", duration)
    return sum(float(amount) * _SECONDS[unit] for amount, unit in parts)


def _check_duration(given: Any) -> Any:
    if not isinstance(given, str) or not _match(DURATION_PATTERN, given):
        raise ValueError(f"expected a duration such as 30s, 5m or 1h30m, not {given!r:.80}")
    return given


def _check_positive(duration: str) -> str:
    if parse_seconds(duration) <= 0:
        raise ValueError("must be longer than zero")
    return duration


Tokens = Annotated[
    int,
    Field(ge=1, le=MAX_TOKENS),
    BeforeValidator(parse_tokens),
    WithJsonSchema(
        {
            "anyOf": [{"type": "integer"}, {"type": "string"}],
            "minimum": 1,
            "maximum": MAX_TOKENS,
            "pattern": TOKENS_PATTERN,
            "maxLength": _MAX_LENGTH,
        }
    ),
]
Duration = Annotated[
    str,
    BeforeValidator(_check_duration),
    AfterValidator(_check_positive),
    WithJsonSchema({"type": "string", "pattern": DURATION_PATTERN, "maxLength": _MAX_LENGTH}),
]
