"""Named columns of numbers, each with values on only some of a log's rows."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymonitor.diagnosis.curve import Flags, Floats, Rows


class Column(NamedTuple):
    name: str
    rows: Rows
    values: Floats

    def latest(self, rows: Rows) -> Floats:
        """Its value on each row, or on the last row before that which has one."""
        picks: Rows = (self.rows.searchsorted(rows, "right") - 1).clip(0)
        return self.values[picks]

    def is_on(self, rows: Rows) -> Flags:
        if not len(self.rows):
            return np.zeros(len(rows), bool)
        return np.equal(self.rows.take(self.rows.searchsorted(rows), mode="clip"), rows)

    def take(self, picks: Flags | Rows | slice) -> "Column":
        return Column(self.name, self.rows[picks], self.values[picks])


class Series(NamedTuple):
    """A column beside the curve."""

    name: str
    steps: Floats
    values: Floats
    is_whole: bool = True  # not thinned


class ColumnBuilder:
    """For a reader that meets one value at a time."""

    def __init__(self) -> None:
        self._arrays: dict[str, tuple[array[int], array[float]]]
        self._arrays = defaultdict(lambda: (array("q"), array("d")))

    def append(self, name: str, row: int, value: float) -> None:
        rows, values = self._arrays[name]
        rows.append(row)
        values.append(value)

    def columns(self) -> list[Column]:
        """In the order of their first values."""
        return [
            Column(name, np.asarray(rows), np.asarray(values))
            for name, (rows, values) in self._arrays.items()
        ]


class Columns:
    def __init__(self) -> None:
        self._parts: dict[str, list[tuple[Rows, Floats]]] = defaultdict(list)

    def add(self, name: str, rows: Sequence[int] | Rows, values: Sequence[float] | Floats) -> None:
        if len(rows):
            self._parts[name].append((np.asarray(rows, np.intp), np.asarray(values, np.float64)))

    def filled(self) -> list[str]:
        return list(self._parts)

    def column(self, name: str) -> Column:
        parts = self._parts.get(name) or [(np.zeros(0, np.intp), np.zeros(0))]
        rows, values = parts[0]
        if len(parts) > 1:
            rows, values = map(np.concatenate, zip(*parts, strict=True))
        if (rows[1:] < rows[:-1]).any():
            order = rows.argsort(kind="stable")
            rows, values = rows[order], values[order]
        parts[:] = [(rows, values)]
        return Column(name, rows, values)
