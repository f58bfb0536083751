"""Brings what a node's workers and ranks print into the node's log, over a Unix socket.

Ray would pass it on by way of the head: late, thinned out, or not at all after a crash.
"""

import asyncio
import contextlib
import logging
import os
import socket
from pathlib import Path

from outlast_api.log_lines import LogLine
from outlast_api.schema import Record
from outlast_runtime.log_capture import LineSplitter, text_of
from outlast_runtime.log_records import fields, log_to

_CHUNK_BYTES = 2**12
# Heartbeats wait meanwhile.
_LINES_AT_A_TIME = 4

log = logging.getLogger("outlast")


class _Sender(Record):
    """A connection's first line. So even a dead rank's last words get its own attempt."""

    attempt: int | None = None
    rank: int | None = None
    records: bool = False


def print_to_agent(path: Path, attempt: int | None = None, rank: int | None = None) -> None:
    """If the agent is gone, the output stays where it was."""
    with contextlib.suppress(OSError):
        with _connect(path, _Sender(attempt=attempt, rank=rank)) as link:
            for stream in 1, 2:
                os.dup2(link.fileno(), stream)
        log_to(_connect(path, _Sender(attempt=attempt, rank=rank, records=True)).detach())


def _connect(path: Path, sender: _Sender) -> socket.socket:
    link = socket.socket(socket.AF_UNIX)
    link.connect(str(path))
    link.sendall(f"{sender.model_dump_json()}\n".encode())
    return link


async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """The agent's side of one connection."""
    splitter, chunk = LineSplitter(), b"?"
    with contextlib.suppress(ConnectionError, ValueError), contextlib.closing(writer):
        sender = _Sender.model_validate_json(await reader.readline())
        own = fields(**sender.model_dump(exclude={"records"}, exclude_none=True))
        levels = logging.getLevelNamesMapping()
        while chunk:
            chunk = await reader.read(_CHUNK_BYTES)
            for count, line in enumerate(filter(bytes.strip, splitter.feed(chunk)), start=1):
                if sender.records and (record := LogLine.decode(line)):
                    level = levels.get(record.level.upper(), logging.INFO)
                    log.log(max(level, logging.INFO), record.message, extra=own)
                else:
                    log.info(text_of(line), extra=own)
                if count % _LINES_AT_A_TIME == 0:
                    await asyncio.sleep(0)
            # A read that finds data waiting does not yield.
            await asyncio.sleep(0)
