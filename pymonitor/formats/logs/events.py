"""TensorBoard's event files, without the pure-Python checksums that slow its own reader."""

import contextlib
import math
import struct
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event

from pymonitor.formats import event_framing
from pymonitor.formats.logs.table import WATCHED_VALUES, Table

_PACKED = {types_pb2.DT_FLOAT: struct.Struct("<f"), types_pb2.DT_DOUBLE: struct.Struct("<d")}
_STEP = "global step"  # outranks any tag that only looks like one


def read(files: list[Path], table: Table) -> None:
    columns: dict[str, tuple[array[int], array[float]] | None] = {}
    event, steps = Event(), array("d")
    for file in files:
        # What follows a torn event cannot be found.
        with contextlib.suppress(DecodeError, UnicodeDecodeError):
            for data in event_framing.unframe(file.read_bytes()):
                event.ParseFromString(data)
                for value in event.summary.value:
                    if (tag := value.tag) not in columns:
                        is_wanted = isinstance(tag, str) and table.wants(tag)
                        columns[tag] = (array("q"), array("d")) if is_wanted else None
                    if (column := columns[tag]) and (number := _scalar(value)) is not None:
                        # See Note [Watched columns].
                        is_spare = len(column[0]) >= WATCHED_VALUES and not table.names[tag]
                        if is_spare and math.isfinite(number):
                            continue
                        column[0].append(len(steps))
                        column[1].append(number)
                        steps.append(event.step)
    for tag, column in columns.items():
        if column and (table.keys.step or table.keys.rank("step", tag) is None):
            table.add(tag, np.asarray(column[0]), np.asarray(column[1]))
    table.add(_STEP, np.arange(len(steps)), np.asarray(steps))


def _scalar(value: Any) -> float | None:
    if (simple := value.simple_value) or value.HasField("simple_value"):
        return float(simple)
    tensor = value.tensor
    if len(listed := tensor.float_val or tensor.double_val) == 1:
        return float(listed[0])
    packed = _PACKED.get(tensor.dtype)
    if packed and len(tensor.tensor_content) == packed.size:
        return float(packed.unpack(tensor.tensor_content)[0])
    return None
