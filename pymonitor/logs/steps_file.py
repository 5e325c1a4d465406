"""pymonitor's own steps.jsonl."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pymonitor.diagnosis.curve import Curve, CurveBuilder
from pymonitor.formats import steps
from pymonitor.logs.cells import add_metric
from pymonitor.logs.columns import Series
from pymonitor.logs.json_lines import parse_at_once, parse_lines
from pymonitor.logs.metrics import Metrics, distinct_rates, shortened
from pymonitor.logs.names import Keys, is_learning_rate
from pymonitor.logs.numbering import lowest_after
from pymonitor.logs.table import Fit, Log, Unread

_MAX_GROUPS = 8
_BLOCK_BYTES = 128 * 2**10  # its objects then fit in the cache, and in memory that is reused
# A step with the figures of 100,000 parameters takes a third of this. A longer line is damage.
_MAX_LINE_BYTES = 64 * 2**20
_WRONG_TYPE = (ValueError, TypeError, AttributeError, OverflowError, LookupError)

_Row = dict[str, Any]


def read(file: BinaryIO, version: int, keys: Keys, folder: Path) -> Log:
    if version > steps.VERSION:
        raise ValueError(
            f"it has format version {version}, from a newer release. Upgrade pymonitor"
        )
    reader = _Reader(keys)
    while block := file.read(_BLOCK_BYTES) + file.readline(_MAX_LINE_BYTES):
        reader.read(block)
    curve = reader.curve.build()
    for role in ("loss", "grad_norm"):
        if keys.given(role) and not np.any(curve.has(role)):
            raise ValueError(f"no step has a metric named {keys.given(role)!r}")
    fits = [reader.as_fit(curve)]
    return Log(
        curve,
        "a pymonitor run",
        fits,
        folder,
        muted=reader.muted,
        rewinds=reader.rewinds,
        unread=reader.unread,
    )


class _Reader:
    def __init__(self, keys: Keys) -> None:
        self.keys, self.count, self.lines = keys, 0, 0
        self.curve, self.unread = CurveBuilder(), Unread()
        self.metrics, self.groups = Metrics(takes_any_name=True), Metrics(takes_any_name=True)
        self.muted: tuple[str, ...] = ()
        self.rewinds: list[_Row] = []

    def read(self, block: bytes) -> None:
        first, self.lines = self.lines + 1, self.lines + block.count(b"\n")
        rows = parse_at_once(block.rstrip().replace(b"\n", b","))
        numbers: Sequence[int] = range(first, first + len(rows))
        if not rows:
            lines, numbers = block.decode(errors="replace").split("\n"), []
            for number, (objects, is_whole) in enumerate(parse_lines(lines), first):
                rows += objects
                numbers += [number] * len(objects)
                if not is_whole and number > self.lines:  # it has no newline
                    self.unread.is_end_cut = True
                elif not is_whole:
                    self.unread.add(number)
        start = 0
        for are_steps, group in _steps_and_events(rows):
            own = numbers[start : (start := start + len(group))]
            self._add_or_count(self._add_steps if are_steps else self._add_events, group, own)

    def _add_or_count(
        self, add: Callable[[list[_Row]], None], rows: list[_Row], numbers: Sequence[int]
    ) -> None:
        """A field of the wrong type costs its line alone, which halving finds."""
        try:
            add(rows)
        except _WRONG_TYPE:
            if len(rows) == 1:
                self.unread.add(numbers[0])
                return
            for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
                self._add_or_count(add, rows[half], numbers[half])

    def _add_steps(self, rows: list[_Row]) -> None:
        """It adds nothing if it raises."""
        has_keys = self.keys != Keys()
        part = Curve.of_steps([_with_keys(r, self.keys) for r in rows] if has_keys else rows)
        rewinds = list(map(dict, filter(None, map(dict.get, rows, itertools.repeat("rewind")))))
        columns: list[tuple[Metrics, str, Sequence[Any]]] = []
        if any(map(dict.get, rows, itertools.repeat("metrics"))):
            logged = [row.get("metrics") or {} for row in rows]
            names = dict.fromkeys(itertools.chain.from_iterable(map(dict.keys, logged)))
            for name in filter(self.metrics.wants, names):
                columns.append((self.metrics, name, [each.get(name) for each in logged]))
        if isinstance(last := rows[-1].get("lr"), list) and len(last) > 1:
            rates = itertools.zip_longest(*(row.get("lr") or () for row in rows))
            for group, column in zip(range(_MAX_GROUPS), rates, strict=False):
                columns.append((self.groups, f"lr of group {group}", column))
        numbers = range(self.count, self.count + len(rows))
        for metrics, name, cells in columns:
            add_metric(metrics, name, numbers, cells)
        self.curve.add(part)
        self.count, self.rewinds = numbers.stop, self.rewinds + rewinds

    def _add_events(self, events: list[_Row]) -> None:
        for event in events:
            kind = None if event.get("format") == steps.FORMAT else event["event"]
            if kind == "resume":
                self.muted = ()
            elif kind == "mute":
                self.muted = tuple(map(str, event.get("codes", ())))
            elif kind == "metrics" and self.count:
                for name, value in event.get("metrics", {}).items():
                    add_metric(self.metrics, name, [self.count - 1], [value])

    def as_fit(self, curve: Curve) -> Fit:
        is_kept = curve["step"] < lowest_after(curve["step"])

        def kept(metrics: Metrics) -> list[Series]:
            columns = (c.take(is_kept[c.rows]) for c in map(metrics.column, metrics.filled()))
            return [
                Series(shortened(name), curve["step"][rows], values, metrics.is_whole(name))
                for name, rows, values in columns
                if len(rows)
            ]

        metrics = [series for series in kept(self.metrics) if series.name != self.keys.loss]
        rates = distinct_rates(kept(self.groups))
        if len(rates) < 2 and (has_rate := is_kept & curve.has("lr")).any():
            rates = [Series("lr", curve["step"][has_rate], curve["lr"][has_rate])]
        elif not rates and (rates := distinct_rates(metrics)):
            metrics = [series for series in metrics if not is_learning_rate(series.name)]
        return Fit(curve, rates=rates, metrics=metrics)


def _steps_and_events(rows: list[_Row]) -> Iterator[tuple[bool, list[_Row]]]:
    """In order, each with whether its rows are steps. An event comes alone."""
    numbers: list[Any] = list(map(dict.get, rows, itertools.repeat("step")))
    if set(map(type, numbers)) == {int} and min(numbers) >= 0 and max(numbers) < 2**53:
        return iter([(True, rows)])
    groups = ((are_steps, list(group)) for are_steps, group in itertools.groupby(rows, _is_step))
    return (
        (are_steps, part)
        for are_steps, group in groups
        for part in ([group] if are_steps else ([event] for event in group))
    )


def _is_step(row: _Row) -> bool:
    return type(step := row.get("step")) is int and 0 <= step < 2**53


def _with_keys(row: dict[str, Any], keys: Keys) -> dict[str, Any]:
    """Puts a logged metric in the place of the loss or the norm."""
    named = {**row.get("metrics", {}), **row}
    return {**row, **{role: named.get(keys.given(role) or role) for role in ("loss", "grad_norm")}}
