"""Where an event keeps its step and its scalars, so that numpy can read all that are like it."""

from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event

from pymonitor.diagnosis.curve import Flags, Floats

Bytes = NDArray[np.uint8]  # an event, or an event a row
_FLOAT: np.dtype[Any] = np.dtype("<f4")
_DOUBLE: np.dtype[Any] = np.dtype("<f8")
_TYPES = {types_pb2.DT_FLOAT: _FLOAT, types_pb2.DT_DOUBLE: _DOUBLE}


class Scalar(NamedTuple):
    tag: str
    start: int
    dtype: np.dtype[Any]

    def values(self, events: Bytes) -> Floats:
        packed = events[:, self.start : self.start + self.dtype.itemsize]
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return packed.view(self.dtype)[:, 0].astype(np.float64)


class Layout(NamedTuple):
    """Of the events that differ only in their time, their step and the values of their scalars."""

    mask: Bytes  # the bits that are the same in all of them
    fixed: Bytes
    step: range  # its bytes, which have seven bits each
    scalars: list[Scalar]

    @classmethod
    def of(cls, data: Bytes) -> "Layout | None":
        """Protobuf writes the event twice, with other numbers, and they are where the two differ.

        `None` if the event was not written in the way that protobuf does it.
        """
        event = _event(data.tobytes())
        values = [value for value in event.summary.value if _scalar(value) is not None]
        copies = []
        for byte in (b"\x11", b"\x22"):
            if event.wall_time:
                event.wall_time = _made_of(byte, _DOUBLE)
            types = [_overwrite(value, byte) for value in values]
            copies.append(np.frombuffer(event.SerializeToString(), np.uint8))
        if len(copies[0]) != len(data) or event.step < 0:
            return None
        varies = copies[0] != copies[1]
        if not ((copies[0] == data) | varies).all():
            return None
        # The time and the step come first, each after one byte, and each is left out if it is 0.
        start = 1 + 9 * bool(event.wall_time)
        step = range(start, start + -(-event.step.bit_length() // 7))
        mask = np.where(varies, 0, 0xFF).astype(np.uint8)
        mask[step] = 0x80
        places = np.flatnonzero(varies)[8 * bool(event.wall_time) :]
        starts = places[np.cumsum([0, *(dtype.itemsize for dtype in types)])[:-1]].tolist()
        tags = [value.tag for value in values]
        return cls(mask, data & mask, step, list(map(Scalar, tags, starts, types)))

    def fits(self, events: Bytes) -> Flags:
        is_alike: Flags = ((events & self.mask) == self.fixed).all(axis=1)
        return is_alike

    def fingerprints(self, events: Bytes) -> NDArray[np.uint32]:
        """Equal for events of one layout, if that differs from this one only in its tags."""
        masked = events & self.mask
        places = np.flatnonzero((masked != self.fixed).any(axis=0))
        weights = np.random.default_rng(0).integers(2**32, size=len(places), dtype=np.uint32)
        prints: NDArray[np.uint32] = masked[:, places] @ weights
        return prints

    def steps(self, events: Bytes) -> Floats:
        steps: Floats = (events[:, self.step] & 0x7F) @ 128.0 ** np.arange(len(self.step))
        return steps


def parse(data: bytes) -> tuple[int, list[tuple[str, float]]]:
    """One event's step and scalars."""
    event = _event(data)
    numbers = ((value.tag, _scalar(value)) for value in event.summary.value)
    return event.step, [(tag, number) for tag, number in numbers if number is not None]


def _event(data: bytes) -> Any:
    try:
        return Event.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return Event()


def _scalar(value: Any) -> float | None:
    if not isinstance(value.tag, str):
        return None
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if len(listed := tensor.float_val or tensor.double_val) == 1:
        return float(listed[0])
    dtype = _TYPES.get(tensor.dtype)
    if dtype is not None and len(tensor.tensor_content) == dtype.itemsize:
        return float(np.frombuffer(tensor.tensor_content, dtype)[0])
    return None


def _overwrite(value: Any, byte: bytes) -> np.dtype[Any]:
    """Sets each byte of the number that `_scalar` reads, and returns its type."""
    if value.HasField("simple_value"):
        value.simple_value = _made_of(byte, _FLOAT)
        return _FLOAT
    tensor = value.tensor
    if len(listed := tensor.float_val or tensor.double_val) == 1:
        dtype = _FLOAT if tensor.float_val else _DOUBLE
        listed[0] = _made_of(byte, dtype)
        return dtype
    tensor.tensor_content = byte * len(tensor.tensor_content)
    return _TYPES[tensor.dtype]


def _made_of(byte: bytes, dtype: np.dtype[Any]) -> float:
    return float(np.frombuffer(byte * dtype.itemsize, dtype)[0])
