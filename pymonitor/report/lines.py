"""A chart of lines over steps, as the shapes that charts.html draws.

It is SVG that stretches to any width while its text keeps its size, so that a phone can read it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymonitor.diagnosis.curve import Floats
from pymonitor.report.axes import Axis, Tick, number

SIZE = 2000  # of the square that paths are drawn in
_BINS = 500
_MARK_GAP = 0.005
_MAX_DOTS = 60


class Line(NamedTuple):
    label: str
    colour: int
    steps: Floats
    values: Floats
    is_dashed: bool = False
    is_named: bool = False  # in the legend, even if it is the only line


class Marks(NamedTuple):
    """Steps at which something happened, or with `starts`, stretches that end at them."""

    kind: str  # the class in the style sheet
    label: str
    steps: Floats
    starts: Floats | None = None


class DrawnLine(NamedTuple):
    line: Line
    path: str
    band: str  # of a long line, whose path is then the mean of each bin
    dots: list[tuple[float, float, str]]


class DrawnMarks(NamedTuple):
    kind: str
    label: str
    spans: list[tuple[float, float, str]]  # from, to, and what a pointer shows


class Chart(NamedTuple):
    title: str
    note: str
    step_ticks: list[Tick]
    value_ticks: list[Tick]
    lines: list[DrawnLine]
    marks: list[DrawnMarks]
    peak: Tick | None  # along the top, if it is above the chart


def draw(
    title: str, across: Axis, lines: list[Line], marks: Sequence[Marks] = (), may_crop: bool = True
) -> Chart:
    up = Axis.of_values([line.values for line in lines], may_crop)
    finite = np.concatenate([line.values[np.isfinite(line.values)] for line in lines])
    notes = ["log scale"] if up.is_log else []
    if len(finite) and up.place(finite.min()) < 0:
        notes.append(f"goes down to {number(finite.min())}")
    steps = np.concatenate([line.steps[np.isfinite(line.values)] for line in lines])
    is_cropped = len(finite) and up.place(finite.max()) > 1
    return Chart(
        title,
        ", ".join(notes) if len(finite) else "no finite value",
        across.step_ticks(),
        up.value_ticks() if len(finite) else [],
        [_draw_line(line, across, up) for line in lines],
        [draw_marks(each, across) for each in marks if len(each.steps)],
        Tick(across.place(steps[finite.argmax()]), number(finite.max())) if is_cropped else None,
    )


def draw_marks(marks: Marks, across: Axis) -> DrawnMarks:
    ends = across.place(marks.steps).clip(0, 1)
    if marks.starts is not None:
        stretches = zip(
            across.place(marks.starts).clip(0, 1), ends, marks.starts, marks.steps, strict=True
        )
        spans = [
            (min(a, b), max(a, b), f"from step {end:.0f} to step {start:.0f}")
            for a, b, start, end in stretches
        ]
        return DrawnMarks(marks.kind, marks.label, spans)
    # Marks that are close become one, so that a million of them make a few shapes.
    order = ends.argsort(kind="stable")
    ends, steps = ends[order], marks.steps[order]
    firsts = np.flatnonzero(np.diff(ends, prepend=-1) > _MARK_GAP)
    spans = []
    for first, stop in zip(firsts, [*firsts[1:], len(ends)], strict=True):
        more = f" and {stop - first - 1:,} more" if stop - first > 1 else ""
        spans.append((ends[first], ends[stop - 1], f"at step {steps[first]:.0f}{more}"))
    return DrawnMarks(marks.kind, marks.label, spans)


def _draw_line(line: Line, across: Axis, up: Axis) -> DrawnLine:
    is_finite = np.isfinite(line.values)
    steps, values = line.steps[is_finite], line.values[is_finite]
    x, y = across.place(steps), 1 - up.place(values).clip(-_BINS, _BINS)
    if len(x) <= 2 * _BINS:
        tips = (f"{number(v)} at step {s:.0f}" for s, v in zip(steps, values, strict=True))
        dots = list(zip(x, y.clip(0, 1), tips, strict=True)) if len(x) <= _MAX_DOTS else []
        return DrawnLine(line, _path(x, y), "", dots)
    # The band has both extremes of each bin, so that no spike is thinned away.
    starts = np.linspace(0, len(x), min(_BINS, len(x) // 5), endpoint=False).astype(int)
    counts = np.diff(starts, append=len(x))
    middles, means = (np.add.reduceat(each, starts) / counts for each in (x, y))
    edges = np.concatenate([np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)[::-1]])
    band = _path(np.concatenate([middles, middles[::-1]]), edges)
    return DrawnLine(line, _path(middles, means), f"{band}Z", [])


def _path(x: Floats, y: Floats) -> str:
    points = (SIZE * np.stack([x, y], axis=1).clip(0, 1)).round().astype(int).ravel().tolist()
    return "M" + " ".join(map(str, points)) if points else ""
