"""Numbers as a reader wants them."""

import math
from datetime import UTC, datetime


def duration(seconds: float) -> str:
    seconds = max(seconds, 0.0)
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if (whole := round(seconds)) < 60:
        return f"{whole} s"
    if whole < 3600:
        return "{} min {} s".format(*divmod(whole, 60)).removesuffix(" 0 s")
    if whole < 48 * 3600:
        return "{} h {} min".format(*divmod(whole // 60, 60)).removesuffix(" 0 min")
    return "{} d {} h".format(*divmod(whole // 3600, 24)).removesuffix(" 0 h")


def amount(value: float, digits: int = 3) -> str:
    """In the units of a spec's `tokens`."""
    value = float(f"{value:.{digits}g}")
    for size, unit in (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"):
        if abs(value) >= size:
            return f"{value / size:g}{unit}"
    return f"{value:g}"


def number(value: float) -> str:
    return f"{value:#.4g}".removesuffix(".") if math.isfinite(value) else "not finite"


def percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}"


def count(many: int, noun: str) -> str:
    return f"{many:,} {noun}{'' if many == 1 else 's'}"
