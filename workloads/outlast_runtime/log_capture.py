"""Catches all that a head or a node prints, takes the secrets out, passes it on and stores it."""

import atexit
import contextlib
import faulthandler
import logging
import os
import sys
import threading
from datetime import UTC, datetime

from outlast_api.redaction import redact
from outlast_core import storage
from outlast_core.output.logs import LogWriter, Source
from outlast_runtime import processes

CHUNK_BYTES = 2**16
LONGEST_LINE = 2**15
# A secret that the limit has cut in two is not recognised, so that much more goes.
_LONGEST_SECRET = 2**12
_LOCAL_FLUSH_SECONDS = 1.0
_REMOTE_FLUSH_SECONDS = 5.0
_DRAIN_SECONDS = 1.0
_LAST_FLUSH_SECONDS = 3.0

log = logging.getLogger("outlast")


class LineSplitter:
    """Cuts a stream into lines, in bounded memory."""

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        """An empty chunk is the stream's end."""
        ending = chunk or (b"\n" if self._pending else b"")
        *lines, self._pending = (p[:LONGEST_LINE] for p in (self._pending + ending).split(b"\n"))
        return lines


class LogCapture:
    """Takes over this process's stdout and stderr, which its children inherit."""

    def __init__(self, name: str, machine: str = "") -> None:
        self._writer = LogWriter(Source(datetime.now(UTC), name, machine))
        self._closing = threading.Event()
        self._storer: threading.Thread | None = None
        self._console = open(os.dup(2), "wb")  # noqa: SIM115
        # No thread outlives a fatal signal, so its stack must not go through the pipe.
        faulthandler.enable(self._console)
        pipe, entrance = os.pipe()
        _print_to(entrance)
        sys.stdout = sys.stderr
        self._pump = threading.Thread(target=self._pass_on, args=(pipe,), daemon=True)
        self._pump.start()
        atexit.register(self.close)
        processes.last_duties.append(self.close)

    def store_in(self, output: str) -> None:
        """Only once the job owns the output. What was printed before is stored too."""
        if not self._storer:
            self._storer = threading.Thread(target=self._keep_stored, args=(output,), daemon=True)
            self._storer.start()

    def close(self) -> None:
        """Waits only briefly for a store that is down."""
        with contextlib.suppress(OSError):
            sys.stderr.flush()
        _print_to(os.open(os.devnull, os.O_WRONLY))
        self._pump.join(_DRAIN_SECONDS)
        self._closing.set()
        if self._storer:
            self._storer.join(_LAST_FLUSH_SECONDS)

    def _pass_on(self, pipe: int) -> None:
        splitter, chunk = LineSplitter(), b"?"
        while chunk:
            chunk = os.read(pipe, CHUNK_BYTES)
            lines = list(map(_clean, splitter.feed(chunk)))
            for line in lines:
                self._writer.add(line)
            # A full disk must not end this thread, or every print would block.
            with contextlib.suppress(OSError):
                self._console.write("".join(f"{line}\n" for line in lines).encode())
                self._console.flush()

    def _keep_stored(self, output: str) -> None:
        pause = _LOCAL_FLUSH_SECONDS if storage.is_local(output) else _REMOTE_FLUSH_SECONDS
        failing = False
        while True:
            last = self._closing.is_set()
            try:
                self._writer.flush(output)
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("cannot store this log for now: %s", error)
                failing = True
            if last:
                return
            self._closing.wait(pause)


def _print_to(descriptor: int) -> None:
    for stream in 1, 2:
        os.dup2(descriptor, stream)
    os.close(descriptor)


def _clean(line: bytes) -> str:
    text = redact(line.decode(errors="replace"))
    return text if len(line) < LONGEST_LINE else f"{text[:-_LONGEST_SECRET]} [cut]"
