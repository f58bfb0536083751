"""Makes this process's logging, its warnings and its uncaught errors into JSON lines."""

import logging
import os
import sys
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from types import TracebackType

from outlast_api.log_lines import LogLine

_FIELDS = "outlast_fields"

log = logging.getLogger("outlast")


@dataclass
class Origin:
    job: str | None = None
    node: str = ""
    attempt: int | None = None
    """The latest that this head or node has started."""

    def line(self, message: str, **fields: object) -> LogLine:
        own = {"time": datetime.now(UTC), "message": message}
        return LogLine.model_validate(vars(self) | own | fields)


origin = Origin()
"""What each of this process's lines says, unless it has fields of its own."""


def fields(**values: str | int | None) -> dict[str, object]:
    """For logging's `extra`. They are kept apart, so that no library's own `extra` passes."""
    return {_FIELDS: values}


class _JsonLines(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor

    def emit(self, record: logging.LogRecord) -> None:
        try:
            own = getattr(record, _FIELDS, {})
            # A file's name may hold surrogates, which JSON in UTF-8 cannot.
            message = self.format(record).rstrip("\n").encode(errors="replace").decode()
            data = origin.line(message, level=record.levelname.lower(), **own).encode()
            while data:
                data = data[os.write(self._descriptor, data) :]
        except Exception:
            self.handleError(record)


def log_to(descriptor: int) -> None:
    """Nothing else may write there: it is what tells a record from a print that looks like one."""
    logging.basicConfig(handlers=[_JsonLines(descriptor)], format="%(message)s", force=True)
    log.setLevel(logging.INFO)
    logging.captureWarnings(True)
    sys.excepthook = _uncaught
    threading.excepthook = _uncaught_in_thread


def _uncaught(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
    log.error("uncaught error", exc_info=error)


def _uncaught_in_thread(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_type is not SystemExit:
        log.error("uncaught error in a thread", exc_info=failure.exc_value)
