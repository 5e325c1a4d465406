"""How TensorBoard's event files frame each event."""

import struct
from collections.abc import Iterator

import google_crc32c

_LENGTH = struct.Struct("<Q")


def frame(data: bytes) -> bytes:
    length = _LENGTH.pack(len(data))
    return b"".join((length, _masked_checksum(length), data, _masked_checksum(data)))


def starts_with_frame(head: bytes) -> bool:
    return _masked_checksum(head[:8]) == head[8:12]


def unframe(data: bytes) -> Iterator[bytes]:
    """Stops at a frame that is torn."""
    start, size, length_at = 12, len(data), _LENGTH.unpack_from
    while start <= size and (end := start + length_at(data, start - 12)[0]) + 4 <= size:
        yield data[start:end]
        start = end + 16


def _masked_checksum(data: bytes) -> bytes:
    crc: int = google_crc32c.value(data)
    return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
