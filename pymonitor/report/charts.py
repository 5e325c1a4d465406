"""Which charts a page has, and what is on each. Runs and fits share them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pymonitor.diagnosis.names import is_held_out, is_score, without_split
from pymonitor.logs.columns import Series
from pymonitor.logs.table import Fit
from pymonitor.report import progress
from pymonitor.report.axes import Axis
from pymonitor.report.diagnose import Report
from pymonitor.report.lines import Chart, Line, Marks, draw

COLOURS = 8  # in page.css
_MAX_FITS = 24  # of one log
_MAX_METRICS = 100
_MAX_EPOCHS = 50


class Charts(NamedTuple):
    training: list[Chart]
    held_out: list[Chart]
    others: list[Chart]


class _Member(NamedTuple):
    label: str  # empty if it is alone
    fit: Fit


def draw_all(runs: Mapping[str, Report], parting_step: int | None = None) -> Charts:
    members = [member for member in _members(runs) if len(member.fit.curve)]
    if not members:
        return Charts([], [], [])
    steps = [
        s.steps for _, fit in members for s in (_column(fit, "step"), *fit.metrics, *fit.rates)
    ]
    across = Axis.of_steps(min(map(np.min, steps)), max(map(np.max, steps)))
    on_all = [
        marks._replace(label=f"{name}: {marks.label}") if len(runs) > 1 else marks
        for name, report in runs.items()
        for marks in rewind_marks(report)
    ]
    if parting_step is not None:
        on_all.append(Marks("parting", "the runs part", np.array([parting_step], float)))
    training = []
    for name, title in (("loss", "Loss"), ("grad_norm", "Gradient norm")):
        if lines := _lines(members, [_judged(fit, name, len(members)) for _, fit in members]):
            events = _events(next(iter(runs.values()))) if len(runs) == 1 else []
            training.append(draw(title, across, lines, [*events, *on_all, *_nonfinite(lines)]))
    if lines := _lines(members, [fit.rates for _, fit in members]):
        training.append(draw("Learning rate", across, lines, on_all, may_crop=False))
    charts = Charts(training, [], [])
    for groups in _metrics_by_name(members):
        names = list(dict.fromkeys(series.name for group in groups for series in group))
        lines = _lines(members, groups)
        chart = draw(" and ".join(names[:3]), across, lines, [*on_all, *_nonfinite(lines)])
        (charts.held_out if any(map(is_held_out, names)) else charts.others).append(chart)
    if lines := _lines(members, [_times(fit, len(members)) for _, fit in members]):
        charts.others.append(draw("Milliseconds a step", across, lines))
    return charts


def rewind_marks(report: Report) -> list[Marks]:
    marks = []
    for kept, label in ((True, "rewind"), (False, "not rewound")):
        chosen = [rewind for rewind in progress.rewinds(report) if rewind.kept == kept]
        ends, starts = np.array([rewind[:2] for rewind in chosen], float).reshape(-1, 2).T
        marks.append(Marks("rewind" if kept else "not-rewound", label, ends, starts))
    return marks


def _members(runs: Mapping[str, Report]) -> Iterator[_Member]:
    for name, report in runs.items():
        fits = report.fits
        if len(fits) > _MAX_FITS:  # those with a finding are the ones to see
            named = {str(finding.evidence.get("fit")) for finding in report.findings}
            fits = sorted(fits, key=lambda fit: fit.name not in named)[:_MAX_FITS]
        for fit in fits:
            names = name if len(runs) > 1 else "", fit.name
            yield _Member(", ".join(filter(None, names)), fit)


def _lines(members: list[_Member], groups: list[list[Series]]) -> list[Line]:
    """Colours tell runs apart if there are several, and otherwise a run's columns."""
    lines = []
    for place, (member, group) in enumerate(zip(members, groups, strict=True)):
        for index, (name, steps, values, _) in enumerate(group):
            if len(members) == 1:
                lines.append(Line(name, index % COLOURS, steps, values))
            else:
                label = f"{member.label}: {name}" if len(group) > 1 else member.label
                line = Line(label, place % COLOURS, steps, values)
                lines.append(line._replace(is_dashed=index > 0, is_named=True))
    return lines


def _column(fit: Fit, name: str) -> Series:
    rows = fit.curve.has(name)
    return Series(name, fit.curve["step"][rows], fit.curve[name][rows])


def _judged(fit: Fit, name: str, members: int) -> list[Series]:
    if not len((series := _column(fit, name)).steps):
        return []
    held_out = progress.held_out_loss(fit) if name == "loss" and members == 1 else None
    return [series._replace(name="training"), held_out.series] if held_out else [series]


def _times(fit: Fit, members: int) -> list[Series]:
    times = {"whole step": fit.curve.step_seconds()}
    if members == 1 and np.nansum(fit.curve["wait"]) > np.nansum(times["whole step"]) / 50:
        times["waiting for data"] = fit.curve["wait"]
    return [
        Series(name, fit.curve["step"][seconds >= 0], 1000 * seconds[seconds >= 0])
        for name, seconds in times.items()
        if (seconds > 0).any()
    ]


def _metrics_by_name(members: list[_Member]) -> list[list[list[Series]]]:
    """For each chart, each member's columns.

    One run's training and held-out accuracy share a chart. With several runs, the noise of the
    first would hide the second, which is the one to compare.
    """
    charts: dict[tuple[tuple[str, ...], bool], list[list[Series]]] = {}
    for place, (_, fit) in enumerate(members):
        for series in sorted(fit.metrics, key=lambda series: is_held_out(series.name)):
            key = without_split(series.name), len(members) > 1 and is_held_out(series.name)
            charts.setdefault(key, [[] for _ in members])[place].append(series)

    def interest(key: tuple[tuple[str, ...], bool]) -> tuple[bool, bool]:
        return key[0] != ("loss",), not is_score(" ".join(key[0]))

    return [charts[key] for key in sorted(charts, key=interest)[:_MAX_METRICS]]


def _events(report: Report) -> list[Marks]:
    curve = report.curve
    would = "" if curve.is_guarded or curve.is_under_deepspeed else "would be "
    edges = curve["step"][curve.epoch_starts()]
    has_edges = len(edges) <= min(_MAX_EPOCHS, len(curve) / 4) and len(report.fits) == 1
    marks = [Marks("epoch", "new epoch", edges)] if has_edges else []
    for action, label in (("clip", "clipped"), ("skip", "skipped")):
        marks.append(Marks(action, would + label, curve["step"][curve.where("action", action)]))
    for severity in ("warning", "error"):
        steps = [finding.step for finding in report.findings if finding.severity == severity]
        marks.append(Marks(severity, severity, np.array(steps, float)))
    return marks


def _nonfinite(lines: list[Line]) -> list[Marks]:
    steps = np.concatenate([line.steps[~np.isfinite(line.values)] for line in lines])
    labels = [line.label for line in lines if not np.isfinite(line.values).all()]
    more = " and more" if len(labels) > 3 else ""
    whose = f" in {', '.join(labels[:3])}{more}" if len(lines) > 1 else ""
    return [Marks("nonfinite", f"not finite{whose}", steps)]
