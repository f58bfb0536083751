"""Catches all that a head or a node prints, and passes it on and stores it as JSON lines."""

import atexit
import contextlib
import faulthandler
import logging
import os
import select
import sys
import threading
from datetime import UTC, datetime

from outlast_api.log_lines import LINE_BYTES, cut_short
from outlast_core import storage
from outlast_core.output.logs import LogWriter, Source
from outlast_runtime import processes
from outlast_runtime.log_records import log_to, origin

_CHUNK_BYTES = 2**16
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
        *lines, self._pending = (p[:LINE_BYTES] for p in (self._pending + ending).split(b"\n"))
        return lines


class LogCapture:
    """Takes over this process's stdout and stderr, which its children inherit."""

    def __init__(self, name: str, machine: str = "", job: str | None = None) -> None:
        origin.job, origin.node = job, name
        self._writer = LogWriter(Source(datetime.now(UTC), name, machine))
        self._closing = threading.Event()
        self._storer: threading.Thread | None = None
        self._console = open(os.dup(2), "wb")  # noqa: SIM115
        # No thread outlives a fatal signal, so its stack must not go through the pipe.
        faulthandler.enable(self._console)
        prints, entrance = os.pipe()
        _redirect(entrance, 1, 2)
        sys.stdout = sys.stderr
        records, self._records = os.pipe()
        log_to(self._records)
        self._pump = threading.Thread(target=self._pass_on, args=(prints, records), daemon=True)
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
        _redirect(os.open(os.devnull, os.O_WRONLY), 1, 2, self._records)
        self._pump.join(_DRAIN_SECONDS)
        self._closing.set()
        if self._storer:
            self._storer.join(_LAST_FLUSH_SECONDS)

    def _pass_on(self, prints: int, records: int) -> None:
        splitters = {prints: LineSplitter(), records: LineSplitter()}
        while splitters:
            # Prints first: an error's record comes after what led to it.
            for pipe in select.select(list(splitters), [], [])[0]:
                chunk = os.read(pipe, _CHUNK_BYTES)
                lines = splitters[pipe].feed(chunk)
                if pipe == prints:
                    self._write([origin.line(text_of(line)).encode() for line in lines])
                else:
                    self._write([line + b"\n" for line in lines])
                if not chunk:
                    del splitters[pipe]

    def _write(self, lines: list[bytes]) -> None:
        for line in lines:
            self._writer.add(line)
        # A full disk must not end this thread, or every print would block.
        with contextlib.suppress(OSError):
            self._console.write(b"".join(lines))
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


def text_of(line: bytes) -> str:
    """Of one that `LineSplitter` gave."""
    text = line.decode(errors="replace")
    return text if len(line) < LINE_BYTES else cut_short(text)


def _redirect(target: int, *streams: int) -> None:
    for stream in streams:
        os.dup2(target, stream)
    os.close(target)
