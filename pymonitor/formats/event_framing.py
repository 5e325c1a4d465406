"""How TensorBoard's event files frame each event."""

import contextlib
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_LENGTH = struct.Struct("<Q")
_HEADER_BYTES = 12  # the length and its checksum
_LIKE_A_HEADER = re.compile(rb"(?=(?!\0{4}).{4}\0{4})", re.DOTALL)


class Block(NamedTuple):
    """A part of a file, with where each of its events starts and ends."""

    data: bytes
    starts: NDArray[np.intp]
    ends: NDArray[np.intp]


class Gap(NamedTuple):
    """Bytes that are no whole frame."""

    is_at_end: bool


def frame(data: bytes) -> bytes:
    length = _LENGTH.pack(len(data))
    return b"".join((length, _masked_checksum(length), data, _masked_checksum(data)))


def starts_with_frame(head: bytes) -> bool:
    return _masked_checksum(head[:8]) == head[8:12]


def unframe(path: Path, block_bytes: int) -> Iterator[Block | Gap]:
    """In order. After a damaged frame it goes on from the next sound one."""
    left, is_in_gap = path.stat().st_size, False
    with path.open("rb") as file:
        data = b""
        # Doubling, since one event can be larger than any block.
        while left > 0 and (more := file.read(min(max(block_bytes, len(data)), left))):
            data, left = data + more, left - len(more)
            while True:
                edges, is_damaged = _sound_edges(data)
                if len(edges) > 1:
                    is_in_gap = False
                    yield Block(data, edges[:-1] + _HEADER_BYTES, edges[1:] - 4)
                data = data[edges[-1] :]
                if not is_damaged:
                    break
                if not is_in_gap:
                    is_in_gap = True
                    yield Gap(is_at_end=False)
                data = data[_next_frame(data) :]
        if data and not is_in_gap:
            yield Gap(is_at_end=True)


def _sound_edges(data: bytes) -> tuple[NDArray[np.intp], bool]:
    """Also whether damage ends them. Only the headers are checked until one is wrong."""
    edges = _edges(data)
    starts = edges[edges + _HEADER_BYTES <= len(data)]
    if not starts.size:
        return edges, False
    headers = sliding_window_view(np.frombuffer(data, np.uint8), _HEADER_BYTES)[starts]
    fields = headers.view([("length", "<u8"), ("checksum", "<u4")])[:, 0]
    lengths, which = np.unique(fields["length"], return_inverse=True)
    checksums = b"".join(_masked_checksum(_LENGTH.pack(length)) for length in lengths.tolist())
    wrong = np.flatnonzero(np.frombuffer(checksums, "<u4")[which] != fields["checksum"])
    if not wrong.size:
        return edges, False
    edges = edges[: wrong[0] + 1]
    last = data[edges[-2] : edges[-1]] if len(edges) > 1 else frame(b"")
    return edges if last == frame(last[_HEADER_BYTES:-4]) else edges[:-1], True


def _next_frame(data: bytes) -> int:
    """If there is none, it is the first place at which more data could show one."""
    starts = (match.start() for match in _LIKE_A_HEADER.finditer(data, 1))
    sound = (start for start in starts if starts_with_frame(data[start : start + _HEADER_BYTES]))
    return next(sound, len(data) - _HEADER_BYTES + 1)


def _edges(data: bytes) -> NDArray[np.intp]:
    edges, edge, size, length_at = [0], 0, len(data), _LENGTH.unpack_from
    with contextlib.suppress(struct.error):  # too few bytes are left to hold a length
        while (edge := edge + length_at(data, edge)[0] + 16) <= size:
            edges.append(edge)
    return np.array(edges)


def _masked_checksum(data: bytes) -> bytes:
    crc: int = google_crc32c.value(data)
    return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
