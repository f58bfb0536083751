"""The little of TensorBoard's file format that scalars need: `Event` messages in TFRecords.

Written out because tensorboardX imports torch, which the head must not load.
"""

import struct
from array import array
from collections.abc import Mapping

_CASTAGNOLI = 0x82F63B78
_CHECKSUM_MASK = 0xA282EAD8
_HEADER_BYTES, _FOOTER_BYTES = 12, 4

# Each is a field's number and wire type, from event.proto and summary.proto.
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY, _SESSION_LOG = b"\t", b"\x10", b"\x1a", b"*", b":"
_VALUE = _TAG = b"\n"
_SIMPLE_VALUE = b"\x15"
_STATUS_START = b"\x08\x01"

OPENING_RECORDS = 2


def opening(step: int, time: float) -> bytes:
    """Starts a file, and tells TensorBoard to forget what it has of `step` and later."""
    version = _event(0, time, _FILE_VERSION, b"brain.Event:2")
    return version + _event(step, time, _SESSION_LOG, _STATUS_START)


def scalars(step: int, time: float, values: Mapping[str, float]) -> bytes:
    """One record."""
    # Unlike `struct`, an array makes a number that is too large infinite.
    summary = b"".join(
        _sized(_VALUE, _sized(_TAG, tag.encode()) + _SIMPLE_VALUE + array("f", [value]).tobytes())
        for tag, value in values.items()
    )
    return _event(step, time, _SUMMARY, summary)


def whole_records(content: bytes) -> int:
    """How many come before the end, or before one that a dying writer tore."""
    count = offset = 0
    while offset + _HEADER_BYTES <= len(content):
        (length,) = struct.unpack_from("<Q", content, offset)
        end = offset + _HEADER_BYTES + length + _FOOTER_BYTES
        if end > len(content) or not content.startswith(_header(length), offset):
            break
        count, offset = count + 1, end
    return count


def _event(step: int, time: float, field: bytes, content: bytes) -> bytes:
    event = _WALL_TIME + struct.pack("<d", time) + _STEP + _varint(step) + _sized(field, content)
    return _header(len(event)) + _with_checksum(event)


def _sized(field: bytes, content: bytes) -> bytes:
    return field + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _header(length: int) -> bytes:
    return _with_checksum(struct.pack("<Q", length))


def _remainder(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ _CASTAGNOLI * (value & 1)
    return value


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def _with_checksum(content: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _REMAINDERS[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + _CHECKSUM_MASK) & 0xFFFFFFFF)
