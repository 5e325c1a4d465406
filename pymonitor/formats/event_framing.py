"""How TensorBoard's event files frame each event."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np

from pymonitor.formats.curve import Rows

_LENGTH = struct.Struct("<Q")


def frame(data: bytes) -> bytes:
    length = _LENGTH.pack(len(data))
    return b"".join((length, _masked_checksum(length), data, _masked_checksum(data)))


def starts_with_frame(head: bytes) -> bool:
    return _masked_checksum(head[:8]) == head[8:12]


def unframe(path: Path, block_bytes: int) -> Iterator[tuple[bytes, Rows, Rows]]:
    """Blocks of the file, with where each event starts and ends. It stops at a torn frame."""
    left = path.stat().st_size
    with path.open("rb") as file:
        data = b""
        # Doubling, since one event can be larger than any block.
        while left > 0 and (more := file.read(min(max(block_bytes, len(data)), left))):
            data, left = data + more, left - len(more)
            edges = _edges(data)
            if len(edges) > 1:
                yield data, edges[:-1] + 12, edges[1:] - 4
            data = data[edges[-1] :]


def _edges(data: bytes) -> Rows:
    edges, edge, size, length_at = [0], 0, len(data), _LENGTH.unpack_from
    with contextlib.suppress(struct.error):  # too few bytes are left to hold a length
        while (edge := edge + length_at(data, edge)[0] + 16) <= size:
            edges.append(edge)
    return np.array(edges)


def _masked_checksum(data: bytes) -> bytes:
    crc: int = google_crc32c.value(data)
    return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
