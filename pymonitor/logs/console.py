"""Console output. Each layout of line is worked out once, and its other lines only sliced."""

import io
import itertools
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np

from pymonitor.logs import alarms, line_names
from pymonitor.logs.cells import add_cells
from pymonitor.logs.names import (
    BAR,
    MEAN_BAR,
    MEAN_BAR_TOTAL,
    is_any_loss,
    is_fit_label,
    is_held_out,
    is_learning_rate,
    is_score,
)
from pymonitor.logs.printed_tables import Headers
from pymonitor.logs.table import Alarm, Table

_CHUNK_CHARACTERS = 2**20
_MAX_LINE = 20_000
_MAX_LAYOUTS = 20_000
_MAX_ALARMS = 50
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_THOUSANDS = re.compile(r",(?<=\d,)(?<!\.\d,)(?<!\.\d\d,)(?=\d{3}(?![\d.]))")
_FRACTION = re.compile(r"(?<![\w.:])\d+\.\d+(?!\.)")
_ALL_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)
_BAR_PARTS = (BAR, MEAN_BAR, MEAN_BAR_TOTAL)
_LOSS, _WORD = re.compile(r"loss\w*", re.IGNORECASE), re.compile(r"[A-Za-z]{2,}")
_GOES_ON = re.compile(r"[-:/]\d")  # as a date, a clock or a count does

_Arrays = dict[str, tuple["array[int]", "array[float]"]]


@dataclass(slots=True)
class _Layout:
    """Of the lines that differ only in their digits."""

    fields: list[tuple[str, slice]] = field(default_factory=list)
    metrics: list[tuple[str, slice]] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # in the chunk that is being read
    # Names such as "loss2", which the key cannot tell from "loss1".
    numbered_names: list[tuple[slice, str]] = field(default_factory=list)
    alarm: str | None = None
    step: slice | None = None  # the one that an alarm names
    is_plain: bool = True  # it has neither numbered names nor an alarm
    unread_names: tuple[str, ...] | None = None  # if it may be a step's line, but has no loss
    beginning: str | None = None  # if it says "loss" where no number for one is read


def read(text: io.TextIOBase, table: Table) -> None:
    table.is_console = True
    reader = _Reader(table)
    for chunk in _chunks(text):
        reader.read(chunk)
    reader.finish()


class _Reader:
    def __init__(self, table: Table) -> None:
        self.table, self.row = table, 0
        self.headers = Headers(table.keys)
        self.columns: _Arrays = {}
        self.metrics: _Arrays = {}
        self.layouts: dict[bytes, _Layout] = {}
        self.alarms: dict[str, deque[Alarm]] = {}
        self.beginnings: set[str] = set()  # of the lines that have a loss
        self.wordings: set[tuple[str, ...]] = set()  # all the words of each

    def read(self, chunk: str) -> None:
        row, layouts, lines = self.row, self.layouts, chunk.split("\n")
        used = list(layouts.values())
        keys = chunk.encode("ascii", "replace").translate(_ALL_DIGITS_ALIKE).split(b"\n")
        for line, key in zip(lines, keys, strict=True):
            row += 1
            layout = layouts.get(key)
            if layout is None or not layout.is_plain:
                if layout is None or (
                    layout.numbered_names
                    and any(line[at] != name for at, name in layout.numbered_names)
                ):
                    # Very long lines are dumps of settings or data.
                    if len(line) > _MAX_LINE:
                        if _LOSS.search(line):
                            self.table.unread.add(row, self._beginning(line) in self.beginnings)
                        continue
                    layout = layouts[key] = self._find_layout(line)
                    used.append(layout)
                if layout.alarm:
                    self._note_alarm(layout.alarm, line, row, layout.step)
            layout.rows.append(row)
        damaged = (layout.rows for layout in used if layout.beginning in self.beginnings)
        for number in sorted(itertools.chain.from_iterable(damaged)):
            self.table.unread.add(number)
        for layout in used:
            if layout.rows:
                self._slice(layout, lines)
        if not self.row:  # the start of a log is enough to show what it is made of
            kinds = Counter(layouts[key].unread_names for key in keys if key in layouts)
            del kinds[None]
            self.table.other_lines = max(kinds.values(), default=0)
        self.row = row
        if self._hand_over_watched() or len(layouts) > _MAX_LAYOUTS:
            layouts.clear()
            self.wordings.clear()

    def finish(self) -> None:
        for name, (rows, values) in self.columns.items():
            self.table.add(name, np.asarray(rows), np.asarray(values))
        for name, (rows, values) in self.metrics.items():
            self.table.metrics.add(name, np.asarray(rows), np.asarray(values))
        noted = [alarm for kind in self.alarms.values() for alarm in kind]
        self.table.alarms = sorted(noted, key=lambda alarm: alarm.row)

    def _slice(self, layout: _Layout, lines: list[str]) -> None:
        rows, first = layout.rows, self.row + 1
        own = [lines[row - first] for row in rows]
        for name, number in layout.fields:
            _extend(self.columns[name], rows, own, number)
        for name, number in layout.metrics:
            picks = self.table.metrics.pick(name, len(rows))
            _extend(self.metrics[name], rows[picks], own[picks], number)
        rows.clear()

    def _hand_over_watched(self) -> bool:
        """Returns whether less is now wanted of a column. See Note [Watched columns]."""
        table, has_changed = self.table, False
        for name, (rows, values) in self.columns.items():
            if rows and table.names.get(name) is False and not is_fit_label(name):
                before = table.wants(name), table.wants_nonfinite(name)
                table.add(name, np.array(rows), np.array(values))
                del rows[:], values[:]
                has_changed |= before != (table.wants(name), table.wants_nonfinite(name))
        return has_changed

    def _note_alarm(self, kind: str, line: str, row: int, at: slice | None) -> None:
        step = float(line[at]) if at else None
        alarm = Alarm(kind, line.strip()[:200], row, step if step and step < 2**53 else None)
        self.alarms.setdefault(kind, deque(maxlen=_MAX_ALARMS)).append(alarm)

    def _find_layout(self, line: str) -> _Layout:
        table, layout = self.table, _Layout()
        if cells := self.headers.name_cells(line):
            names = {name: (slice(0), number) for name, number in cells.items()}
            names |= line_names.find_bar_after_cells(line)
        else:
            if self.headers.learn(line):
                self.layouts.clear()
            names = line_names.find_names(line)
        layout.alarm = alarms.kind_of(line)
        if layout.alarm:
            steps = [at for name, (_, at) in names.items() if self._fills("step", name)]
            layout.step = next((at for at in steps if line[at].isdigit()), None)
            names = {name: at for name, at in names.items() if name.lower() == "loss"}
        has_read_nan = False
        is_of_training = any(table.keys.wants(n) or is_held_out(n) or is_score(n) for n in names)
        for name, (label, number) in names.items():
            may_be_drawn = is_of_training or is_learning_rate(name)
            is_drawn = may_be_drawn and not _GOES_ON.match(line, number.stop)
            if is_drawn := is_drawn and table.metrics.wants(name):
                self.metrics.setdefault(name, (array("q"), array("d")))
                layout.metrics.append((name, number))
            if line[label] and any(map(str.isdigit, name)) and (is_drawn or self._may_matter(name)):
                layout.numbered_names.append((label, line[label]))
            is_finite = not line[number][-1].isalpha()
            if self._wants(name, is_finite):
                self.columns.setdefault(name, (array("q"), array("d")))
                layout.fields.append((name, number))
                has_read_nan |= not is_finite
        if not (layout.alarm or any(self._fills("loss", name) for name in names)):
            counts = any(self._fills("step", name) or self._fills("epoch", name) for name in names)
            is_evaluation = any(map(is_held_out, names)) or (
                any(map(is_score, names)) and not counts
            )
            if alarms.has_nan(line) and not (has_read_nan or is_evaluation or table.keys.loss):
                layout.alarm = "unread"
            is_aside = is_evaluation or cells or any(name in names for name in _BAR_PARTS)
            if _FRACTION.search(line) and not is_aside:
                layout.unread_names = tuple(names)
        if any(self._fills("loss", name) for name in names):
            self.beginnings.update(filter(None, [self._beginning(line)]))
            words = tuple(_WORD.findall(line))
            half = words[: len(words) // 2]
            if words == 2 * half and half in self.wordings:  # two lines that lost their newline
                layout.beginning = self._beginning(line)
            self.wordings.add(words)
        elif not (layout.alarm or any(map(is_any_loss, names))):
            layout.beginning = self._beginning(line)
        layout.is_plain = not (layout.alarm or layout.numbered_names)
        return layout

    def _beginning(self, line: str) -> str | None:
        """Its words up to the loss's name, which show a step's line whatever has become of it."""
        given = self.table.keys.loss
        match = re.search(re.escape(given), line) if given else _LOSS.search(line)
        return match and " ".join(_WORD.findall(line, 0, min(match.end(), _MAX_LINE)))

    def _wants(self, name: str, is_finite: bool) -> bool:
        if name in _BAR_PARTS or is_fit_label(name):
            return True
        return self.table.wants(name) if is_finite else self.table.wants_nonfinite(name)

    def _may_matter(self, name: str) -> bool:
        """Whether this name, or one with other digits, may be a column."""
        return bool(self.table.keys.loss or self.table.keys.grad_norm or self.table.keys.step) or (
            self.table.wants(name)
        )

    def _fills(self, role: str, name: str) -> bool:
        return self.table.keys.rank(role, name) is not None


def _extend(
    column: tuple["array[int]", "array[float]"], rows: list[int], lines: list[str], number: slice
) -> None:
    column[0].fromlist(rows)
    column[1].fromlist(list(map(float, map(itemgetter(number), lines))))


def read_by_pattern(text: io.TextIOBase, table: Table, pattern: re.Pattern[str]) -> None:
    cells: dict[str, dict[int, str]] = {name: {} for name in pattern.groupindex}
    missed: deque[Alarm] = deque(maxlen=_MAX_ALARMS)
    for number, line in enumerate(line for chunk in _chunks(text) for line in chunk.split("\n")):
        if match := pattern.search(line):
            for name, value in match.groupdict().items():
                if value is not None:
                    cells[name][number] = value
        # A pattern such as [\d.]+ passes over the very lines that matter.
        elif alarms.has_nan(line):
            missed.append(Alarm(alarms.kind_of(line) or "unread", line.strip()[:200], number, None))
    if not any(cells.values()):
        raise ValueError("no line matches the pattern")
    table.alarms = list(missed)
    for name, column in cells.items():
        if table.wants(name) or table.metrics.wants(name):
            add_cells(table, name, list(column), list(column.values()), "line")


def _chunks(text: io.TextIOBase) -> Iterator[str]:
    while chunk := text.read(_CHUNK_CHARACTERS):
        chunk = (chunk + text.readline(_MAX_LINE)).removesuffix("\n")
        yield _THOUSANDS.sub("", _ESCAPE.sub("", chunk.replace("\b", "").replace("\xa0", " ")))
