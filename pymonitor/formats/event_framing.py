"""How TensorBoard's event files frame each event: its length, a checksum, it, and a checksum."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import google_crc32c

_HEADER = struct.Struct("<QI")  # the length and its checksum
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
# No event is empty or takes 4 GiB, so only the upper half of a length is zero.
_LIKE_A_HEADER = re.compile(rb"(?=(?!\0{4}).{4}\0{4})", re.DOTALL)


class Gap(NamedTuple):
    """Bytes that are no whole frame."""

    is_at_end: bool  # the file stops within a frame, as it does while a run is writing


def frame(event: bytes) -> bytes:
    length = _LENGTH.pack(len(event))
    return b"".join((length, _masked_checksum(length), event, _masked_checksum(event)))


def starts_with_frame(head: bytes) -> bool:
    return _masked_checksum(head[: _LENGTH.size]) == head[_LENGTH.size : _HEADER.size]


def unframe(data: bytes) -> Iterator[bytes | Gap]:
    """The events in order. After a damaged frame it goes on from the next sound one."""
    start, is_in_gap = 0, False
    while start + _HEADER.size <= len(data):
        header = data[start : start + _HEADER.size]
        event_end = start + _HEADER.size + _HEADER.unpack(header)[0]
        end = event_end + _CHECKSUM.size
        if starts_with_frame(header):
            if end > len(data):
                break
            event = data[start + _HEADER.size : event_end]
            if _masked_checksum(event) == data[event_end:end]:
                yield event
                start, is_in_gap = end, False
                continue
        if not is_in_gap:
            yield Gap(is_at_end=False)
        following = _LIKE_A_HEADER.search(data, start + 1)
        start, is_in_gap = following.start() if following else len(data), True
    if start < len(data) and not is_in_gap:
        yield Gap(is_at_end=True)


def _masked_checksum(data: bytes) -> bytes:
    crc: int = google_crc32c.value(data)
    return _CHECKSUM.pack((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
