"""pymonitor's own steps.jsonl."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pymonitor.formats import steps
from pymonitor.formats.curve import Curve
from pymonitor.formats.logs.cells import add_metric
from pymonitor.formats.logs.columns import Series
from pymonitor.formats.logs.json_rows import parse_lines
from pymonitor.formats.logs.metrics import Metrics, distinct_rates
from pymonitor.formats.logs.names import Keys, is_learning_rate
from pymonitor.formats.logs.numbering import lowest_after
from pymonitor.formats.logs.table import Fit, Log

_MAX_GROUPS = 8

_Row = dict[str, Any]


def read(file: BinaryIO, version: int, keys: Keys, folder: Path) -> Log:
    if version > steps.VERSION:
        raise ValueError(
            f"it has format version {version}, from a newer release. Upgrade pymonitor"
        )
    reader = _Reader(keys)
    for chunk in parse_lines(file):
        for are_steps, rows in _steps_and_events(chunk):
            try:
                (reader.add_steps if are_steps else reader.add_events)(rows)
            except (ValueError, TypeError, AttributeError, OverflowError) as error:
                line = f"a step from {rows[0]['step']} on" if are_steps else "an event"
                raise ValueError(f"{line} has a field of the wrong type ({error})") from None
    curve, reader.parts = Curve.join(reader.parts), []
    for role in ("loss", "grad_norm"):
        if keys.given(role) and not np.any(curve.has(role)):
            raise ValueError(f"no step has a metric named {keys.given(role)!r}")
    fits = [reader.as_fit(curve)]
    return Log(curve, _describe(folder), fits, folder, muted=reader.muted, rewinds=reader.rewinds)


class _Reader:
    def __init__(self, keys: Keys) -> None:
        self.keys, self.count = keys, 0
        self.parts: list[Curve] = []
        self.metrics, self.groups = Metrics(takes_any_name=True), Metrics(takes_any_name=True)
        self.muted: tuple[str, ...] = ()
        self.rewinds: list[_Row] = []

    def add_steps(self, rows: list[_Row]) -> None:
        has_keys = self.keys != Keys()
        self.parts.append(
            Curve.of_steps([_with_keys(r, self.keys) for r in rows] if has_keys else rows)
        )
        numbers = range(self.count, self.count + len(rows))
        self.count = numbers.stop
        self.rewinds += map(dict, filter(None, map(dict.get, rows, itertools.repeat("rewind"))))
        if any(map(dict.get, rows, itertools.repeat("metrics"))):
            logged = [row.get("metrics") or {} for row in rows]
            for name in dict.fromkeys(itertools.chain.from_iterable(logged)):
                if self.metrics.wants(name):
                    add_metric(self.metrics, name, numbers, [each.get(name) for each in logged])
        if isinstance(last := rows[-1].get("lr"), list) and len(last) > 1:
            rates = itertools.zip_longest(*(row.get("lr") or () for row in rows))
            for group, column in zip(range(_MAX_GROUPS), rates, strict=False):
                add_metric(self.groups, f"lr of group {group}", numbers, column)

    def add_events(self, events: list[_Row]) -> None:
        for event in events:
            if event.get("event") == "resume":
                self.muted = ()
            elif event.get("event") == "mute":
                self.muted = tuple(map(str, event.get("codes", ())))
            elif event.get("event") == "metrics" and self.count:
                for name, value in event.get("metrics", {}).items():
                    add_metric(self.metrics, name, [self.count - 1], [value])

    def as_fit(self, curve: Curve) -> Fit:
        is_kept = curve["step"] < lowest_after(curve["step"])

        def kept(metrics: Metrics) -> list[Series]:
            columns = (c.take(is_kept[c.rows]) for c in map(metrics.column, metrics.filled()))
            return [
                Series(name, curve["step"][rows], values, metrics.is_whole(name))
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
    """In order, each with whether its rows are steps."""
    numbers: list[Any] = list(map(dict.get, rows, itertools.repeat("step")))
    if set(map(type, numbers)) == {int} and min(numbers) >= 0 and max(numbers) < 2**53:
        return iter([(True, rows)])
    return ((are_steps, list(group)) for are_steps, group in itertools.groupby(rows, _is_step))


def _is_step(row: _Row) -> bool:
    return type(step := row.get("step")) is int and 0 <= step < 2**53


def _describe(folder: Path) -> str:
    """Which of the runs in its folder this is."""
    earlier = _runs_named(folder, steps.EARLIER_RUN.format("[0-9]*"))
    what = "a pymonitor run"
    if earlier:
        where = (
            f"one is in {earlier[0]}"
            if len(earlier) == 1
            else f"are in {earlier[0]} to {earlier[-1]}"
        )
        what = (
            f"the latest of {len(earlier) + 1} pymonitor runs in its folder (the earlier {where})"
        )
    if beside := [name for name in _runs_named(folder, "[0-9]*") if name.isdecimal()]:
        what += f", but not those that began while it was open (subfolder {', '.join(beside)})"
    if others := _runs_named(folder, "optimizer[0-9]*"):
        what += f", but not its other optimizers (subfolder {', '.join(others)})"
    return what


def _runs_named(folder: Path, pattern: str) -> list[str]:
    names = (path.parent.name for path in folder.glob(f"{pattern}/{steps.FILE_NAME}"))
    return sorted(names, key=lambda name: (len(name), name))


def _with_keys(row: dict[str, Any], keys: Keys) -> dict[str, Any]:
    """Puts a logged metric in the place of the loss or the norm."""
    named = {**row.get("metrics", {}), **row}
    return {**row, **{role: named.get(keys.given(role) or role) for role in ("loss", "grad_norm")}}
