"""The report's charts, as PNG, which stays small for a million steps and carries no markup."""

import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from pymonitor.diagnosis.offline import Report
from pymonitor.formats.curve import Curve, Flags, Floats, Rows

_BINS = 2000
_MAX_LAYERS = 60
_MAX_LABELS = 5
_LINE, _CLIP, _SKIP, _FAINT = "#2b5c8a", "#e69f00", "#c62828", "#9aa4ae"
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # a name with dollar signs stays text
    "axes.formatter.use_mathtext": False,
    "text.usetex": False,
}


class Chart(NamedTuple):
    title: str
    png: bytes


def draw(report: Report) -> list[Chart]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # such as glyphs that the font lacks
        return [Chart(title, _png(figure)) for title, figure in _figures(report)]


def _figures(report: Report) -> Iterator[tuple[str, Figure]]:
    curve = report.curve
    for name, title in (("loss", "Loss"), ("grad_norm", "Gradient norm")):
        if curve.has(name).any():
            figure, axes = _new(curve)
            for number, fit in enumerate(report.fits):
                colour = f"C{number}" if fit.name else _LINE
                label = "".join(filter(str.isprintable, fit.name[:40])) * (number < _MAX_LABELS)
                _plot(axes, fit.curve["step"], fit.curve[name], colour, label or None)
            _mark_steps(axes, curve, name)
            yield title, figure
    if snapshots := {s: n for s, n in report.log.layer_norms.items() if n and s in curve["step"]}:
        yield "Gradient norm by parameter", _heat_map(dict(sorted(snapshots.items())))
    seconds = curve.step_seconds()
    if (seconds > 0).any():
        figure, axes = _new(curve)
        _plot(axes, curve["step"], np.where(seconds > 0, 1000 * seconds, np.nan), _LINE, "step")
        if (waits := curve["wait"] > 0).any():
            _plot(
                axes, curve["step"][waits], 1000 * curve["wait"][waits], _CLIP, "waiting for data"
            )
        _add_legend(axes)
        yield "Time, in milliseconds", figure


def _new(curve: Curve) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(10, 2.6))
    axes = figure.add_axes((0.07, 0.17, 0.91, 0.72))
    first, last = curve["step"].min(), curve["step"].max()
    margin = max(last - first, 1) / 100
    axes.set(xlabel="step", xlim=(first - margin, last + margin))
    return figure, axes


def _plot(axes: Axes, steps: Floats, values: Floats, colour: str, label: str | None) -> None:
    is_finite = np.isfinite(values)
    steps, values = steps[is_finite], values[is_finite].clip(-1e100, 1e100)
    if not len(values):
        return
    if values.min() >= 0 and values.max() > 20 * np.quantile(values, 0.05) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    if len(values) > 2 * _BINS:
        # Both extremes of each bin, so that no spike is thinned away.
        starts = np.linspace(0, len(values), _BINS, endpoint=False).astype(int)
        extremes = [reduce.reduceat(values, starts) for reduce in (np.minimum, np.maximum)]
        steps, values = steps[starts].repeat(2), np.stack(extremes, axis=1).ravel()
    axes.plot(
        steps, values, color=colour, linewidth=0.8, label=label, marker="." * (len(values) < 50)
    )


def _mark_steps(axes: Axes, curve: Curve, name: str) -> None:
    steps, would = curve["step"], "" if curve.is_guarded else "would be "

    def mark(rows: Flags | Rows, label: str, span: tuple[float, float], **style: Any) -> None:
        if len(at := steps[rows]):
            at = at[np.unique((at - at[0]) * _BINS // (np.ptp(steps) + 1), return_index=True)[1]]
            axes.vlines(at, *span, transform=axes.get_xaxis_transform(), label=label, **style)

    if len(edges := curve.epoch_starts()) <= 100:
        mark(edges, "epoch edge", (0, 1), color=_FAINT, linewidth=0.6, linestyle=":", zorder=0)
    mark(curve.where("action", "clip"), f"{would}clipped", (0, 0.05), color=_CLIP, linewidth=0.8)
    mark(
        curve.where("action", "skip"), f"{would}skipped", (0, 1), color=_SKIP, alpha=0.45, zorder=1
    )
    mark(curve.is_nonfinite(name), "not finite", (0.95, 1), color="black")
    _add_legend(axes)


def _add_legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, borderaxespad=0)


def _heat_map(snapshots: dict[int, dict[str, Any]]) -> Figure:
    names = list(dict.fromkeys(name for norms in snapshots.values() for name in norms))
    norms = np.array([[_as_float(n.get(name, 0)) for n in snapshots.values()] for name in names])
    usable = norms[np.isfinite(norms) & (norms > 0)]
    low, high = np.quantile(usable, (0.01, 1)).clip(1e-30, 1e30) if usable.size else (1, 1)
    colours = matplotlib.colormaps["viridis"].with_extremes(bad=_SKIP, under="#dde2e7")

    figure = Figure(figsize=(10, 1.2 + 0.14 * min(len(names), _MAX_LAYERS)), layout="constrained")
    axes = figure.add_subplot()
    image = axes.imshow(
        np.where(norms == 0, low / 2, np.where(np.isfinite(norms), norms.clip(low), np.nan)),
        cmap=colours,
        norm=LogNorm(low, max(high, 2 * low)),
        aspect="auto",
        interpolation="nearest",
    )
    rows = range(0, len(names), -(-len(names) // _MAX_LAYERS))
    labels = ("".join(filter(str.isprintable, names[row][-48:])) for row in rows)
    axes.set_yticks(rows, list(labels), fontsize=7)
    columns = range(0, len(snapshots), -(-len(snapshots) // 12))
    axes.set_xticks(columns, [str(step) for step in list(snapshots)[:: columns.step]])
    axes.set_xlabel("step (red: not finite; grey: zero or none)")
    figure.colorbar(image, format="{x:g}", pad=0.01).minorticks_off()
    return figure


def _as_float(value: object) -> float:
    """Non-finite norms are strings in the file."""
    return value if isinstance(value, float) else np.nan


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160, metadata={"Software": None})
    return buffer.getvalue()
