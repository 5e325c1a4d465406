"""TensorBoard's event files, without the pure-Python checksums that slow its own reader."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pymonitor.diagnosis.curve import Floats, Rows
from pymonitor.formats import event_framing
from pymonitor.logs import event_layout
from pymonitor.logs.columns import Column, Columns
from pymonitor.logs.event_layout import Bytes, Layout
from pymonitor.logs.table import WATCHED_VALUES, Table

_STEP = "global step"  # outranks any tag that only looks like one
_BLOCK_BYTES = 2**24
_MIN_ALIKE = 16  # fewer are quicker to parse one by one


def read(files: list[Path], table: Table) -> None:
    scalars, steps = Columns(), []
    first = 0
    for file in files:
        for part in event_framing.unframe(file, _BLOCK_BYTES):
            if isinstance(part, event_framing.Gap):
                table.unread.is_end_cut |= part.is_at_end
                if not part.is_at_end:
                    table.unread.add(first + 1, unit="event")
                continue
            data, starts, ends = part
            block = _Block(table, scalars, first, len(starts))
            block.read(data, starts, ends - starts)
            steps.append(block.steps)
            first += len(starts)
    if steps:
        _fill(table, scalars, np.concatenate(steps))


class _Block:
    """Some events in a row, of which the first is the log's row `first`."""

    def __init__(self, table: Table, scalars: Columns, first: int, count: int) -> None:
        self.table, self.scalars, self.first = table, scalars, first
        self.steps = np.zeros(count)

    def read(self, data: bytes, starts: Rows, lengths: Rows) -> None:
        is_read = lengths == 0
        for rows in _groups(lengths):
            if length := int(lengths[rows[0]]):
                events = sliding_window_view(np.frombuffer(data, np.uint8), length)[starts[rows]]
                is_read[rows] = self._read_alike(events, rows)
        columns: dict[str, tuple[array[int], array[float]]]
        columns = defaultdict(lambda: (array("q"), array("d")))
        for row in np.flatnonzero(~is_read).tolist():
            start = starts[row]
            self.steps[row], values = event_layout.parse(data[start : start + lengths[row]])
            for tag, value in values:
                columns[tag][0].append(row)
                columns[tag][1].append(value)
        for tag, (some_rows, numbers) in columns.items():
            if self._wants(tag):
                self.scalars.add(tag, np.asarray(some_rows) + self.first, np.asarray(numbers))

    def _read_alike(self, events: Bytes, rows: Rows) -> np.ndarray:
        """Reads events of one length, a layout at a time, and returns which of them it read."""
        is_read = np.zeros(len(rows), bool)
        for _ in range(4):  # tags and steps of different lengths can add up to the same
            left = np.flatnonzero(~is_read)
            if len(left) < _MIN_ALIKE or not (guide := Layout.of(events[left[len(left) // 2]])):
                break
            for group in _groups(guide.fingerprints(events[left])):
                if layout := Layout.of(events[left[group[0]]]):
                    members = left[group][layout.fits(events[left[group]])]
                    self._add(layout, events[members], rows[members])
                    is_read[members] = True
        return is_read

    def _add(self, layout: Layout, events: Bytes, rows: Rows) -> None:
        self.steps[rows] = layout.steps(events)
        for scalar in layout.scalars:
            if self._wants(scalar.tag):
                self.scalars.add(scalar.tag, rows + self.first, scalar.values(events))

    def _wants(self, tag: str) -> bool:
        return self.table.wants(tag) or self.table.metrics.wants(tag)


def _groups(keys: np.ndarray) -> Iterator[Rows]:
    """The rows of each key that comes often enough."""
    order = keys.argsort(kind="stable")
    edges = np.flatnonzero(np.diff(keys[order])) + 1
    starts, ends = np.append(0, edges), np.append(edges, len(keys))
    for place in np.flatnonzero(ends - starts >= _MIN_ALIKE):
        yield order[starts[place] : ends[place]]


def _fill(table: Table, scalars: Columns, steps: Floats) -> None:
    is_judged = np.zeros(len(steps), bool)
    for column in sorted(map(scalars.column, scalars.filled()), key=lambda c: c.rows[0]):
        if table.metrics.wants(tag := column.name):
            table.metrics.add(*column.take(table.metrics.pick(tag, len(column.rows))))
        if table.wants(tag):
            if not table.names[tag]:  # see Note [Watched columns]
                is_early = np.arange(len(column.rows)) < WATCHED_VALUES
                column = column.take(is_early | ~np.isfinite(column.values))
            is_judged[column.rows] = True
            if table.keys.step or table.keys.rank("step", tag) is None:
                table.add(*column)
    every = Column(_STEP, np.arange(len(steps)), steps)
    table.add(*(every if is_judged.all() else every.take(is_judged)))
    table.metrics.steps = every
