"""TensorBoard's records. Its own writers wait on the store, and tensorboardX imports torch."""

import io
from collections.abc import Mapping

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4

OPENING_RECORDS = 2


def opening(step: int, time: float) -> bytes:
    """Starts a file, and tells TensorBoard to forget what it has of `step` and later."""
    version = Event(wall_time=time, file_version="brain.Event:2")
    restart = Event(wall_time=time, step=step, session_log=SessionLog(status=SessionLog.START))
    return _record(version) + _record(restart)


def scalars(step: int, time: float, values: Mapping[str, float]) -> bytes:
    """One record."""
    summary = Summary(value=[Summary.Value(tag=k, simple_value=v) for k, v in values.items()])
    return _record(Event(wall_time=time, step=step, summary=summary))


def whole_records(content: bytes) -> int:
    """How many come before the end, or before one that a dying writer tore."""
    count = offset = 0
    # A crash may leave zeros where the file's end should be.
    while length := int.from_bytes(content[offset : offset + _LENGTH_BYTES], "little"):
        offset += _LENGTH_BYTES + length + 2 * _CHECKSUM_BYTES
        if offset > len(content):
            break
        count += 1
    return count


def _record(event: Event) -> bytes:
    RecordWriter(buffer := io.BytesIO()).write(event.SerializeToString())
    return buffer.getvalue()
