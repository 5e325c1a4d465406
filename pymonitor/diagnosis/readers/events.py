"""TensorBoard's event files, without the pure-Python checksums that slow its own reader."""

import contextlib
import re
import struct
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event

from pymonitor import event_framing
from pymonitor.diagnosis.readers.table import Table

_PACKED = {types_pb2.DT_FLOAT: struct.Struct("<f"), types_pb2.DT_DOUBLE: struct.Struct("<d")}
_STEP = "global step"  # outranks any tag that only looks like one


# A time, a step, then a summary that ends in a float. Once protobuf has shown such a summary to be
# one tag's only value, others with the same bytes need no parsing.
_LONE_VALUE = re.compile(
    rb"(?:\x09.{8})?((?:\x10[\x80-\xff]*[\0-\x7f])?)(\x2a.*\x15)(.{4})", re.DOTALL
)
_FLOAT = _PACKED[types_pb2.DT_FLOAT].unpack

_Column = tuple["array[int]", "array[float]"]


def read(files: list[Path], table: Table) -> None:
    reader = _Reader(table)
    for file in files:
        # What follows a torn event cannot be found.
        with contextlib.suppress(DecodeError, UnicodeDecodeError):
            reader.add(event_framing.unframe(file.read_bytes()))
    for tag, column in reader.columns.items():
        if column and (table.keys.step or table.keys.rank("step", tag) is None):
            table.add(tag, np.asarray(column[0]), np.asarray(column[1]))
    table.add(_STEP, np.arange(len(reader.steps)), np.asarray(reader.steps))


class _Reader:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._by_summary: dict[bytes, _Column | None] = {}
        self.columns: dict[str, _Column | None] = {}
        self.steps = array("d")

    def add(self, events: Iterable[bytes]) -> None:
        event, steps, by_summary = Event(), self.steps, self._by_summary
        parse, encoded_step, step = event.ParseFromString, b"", 0
        for data in events:
            lone = _LONE_VALUE.fullmatch(data)
            if lone and lone[2] in by_summary:
                if column := by_summary[lone[2]]:
                    if lone[1] != encoded_step:
                        parse(encoded_step := lone[1])
                        step = event.step
                    column[0].append(len(steps))
                    column[1].append(_FLOAT(lone[3])[0])
                    steps.append(step)
                continue
            parse(data)
            for value in (values := event.summary.value):
                column = self._column_of(value.tag)
                if column and (number := value.simple_value or _scalar(value)) is not None:
                    column[0].append(len(steps))
                    column[1].append(number)
                    steps.append(event.step)
                if lone and len(values) == 1 and value.HasField("simple_value"):
                    by_summary[lone[2]] = column

    def _column_of(self, tag: str) -> _Column | None:
        if tag not in self.columns:
            is_wanted = isinstance(tag, str) and self._table.wants(tag)
            self.columns[tag] = (array("q"), array("d")) if is_wanted else None
        return self.columns[tag]


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return 0.0
    tensor = value.tensor
    if len(listed := tensor.float_val or tensor.double_val) == 1:
        return float(listed[0])
    packed = _PACKED.get(tensor.dtype)
    if packed and len(tensor.tensor_content) == packed.size:
        return float(packed.unpack(tensor.tensor_content)[0])
    return None
