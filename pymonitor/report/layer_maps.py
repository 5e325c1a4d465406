"""Each parameter's norm over time, as a picture with a row for each."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from pymonitor.diagnosis.curve import Curve, Floats, LayerField, Rows
from pymonitor.report.axes import Axis, Tick, number
from pymonitor.report.charts import rewind_marks
from pymonitor.report.diagnose import Report
from pymonitor.report.lines import DrawnMarks, draw_marks

_TITLES: dict[LayerField, str] = {
    "param_norms": "Gradient norm",
    "weight_norms": "Weight norm",
    "update_ratios": "Update norm over weight norm",
}
_WIDTH, _MAX_ROWS, _MAX_LABELS = 400, 240, 30
# As in the legend of page.css.
_RAMP = np.array([(40, 26, 92), (45, 105, 150), (38, 165, 135), (150, 208, 72), (252, 232, 64)])
_ZERO, _NONFINITE = (170, 176, 184), (220, 40, 40)


class LayerMap(NamedTuple):
    title: str
    png: str  # in base 64
    labels: list[str]  # evenly spaced, from the top
    note: str
    lowest: str
    highest: str
    step_ticks: list[Tick]
    marks: list[DrawnMarks]


def draw(report: Report) -> list[LayerMap]:
    maps, curve = [], report.curve
    for field, title in _TITLES.items():
        steps, names, norms = curve.by_layer(field, at_most=2 * _WIDTH)
        if names:
            across = Axis.of_steps(curve.step_at(0), curve.step_at(-1))
            marks = [draw_marks(each, across) for each in rewind_marks(report) if len(each.steps)]
            sampled = curve.take(curve["step"].searchsorted(steps))
            # On a sound step it stands for a missing gradient, or a ratio to a weight of 0.
            is_sound = np.isfinite(sampled["grad_norm"])
            norms = np.where(is_sound & ~np.isfinite(norms), 0, norms)
            columns = _snapshot_in_each_column(sampled, across)
            maps.append(_draw_one(title, names, norms[:, columns], across, marks))
    return maps


def _draw_one(
    title: str, names: list[str], norms: Floats, across: Axis, marks: list[DrawnMarks]
) -> LayerMap:
    # A row that stands for several parameters shows the largest, or a NaN among them.
    merged = -(-len(names) // _MAX_ROWS)
    norms = np.maximum.reduceat(norms, range(0, len(names), merged))
    rows_a_label = -(-len(norms) // _MAX_LABELS)
    usable = np.log10(norms[np.isfinite(norms) & (norms > 0)])
    low, high = np.quantile(usable, (0.01, 0.99)) if usable.size else (0, 0)
    high = max(high, low + 0.3)

    shades, stops = np.log10(np.where(norms > 0, norms, 1)), np.linspace(low, high, len(_RAMP))
    pixels = np.stack([np.interp(shades, stops, channel) for channel in _RAMP.T], axis=-1)
    pixels[norms == 0], pixels[~np.isfinite(norms)] = _ZERO, _NONFINITE
    image = Image.new("RGBA", (_WIDTH, -(-len(norms) // rows_a_label) * rows_a_label))
    image.paste(Image.fromarray(pixels.astype(np.uint8)))
    image.save(buffer := io.BytesIO(), "PNG")

    every = merged * rows_a_label
    return LayerMap(
        title,
        base64.b64encode(buffer.getvalue()).decode(),
        names[::every],
        f"{len(names):,} parameters, one in {every} named" if every > 1 else "",
        number(10**low, 2),
        number(10 ** min(high, 308), 2),
        across.step_ticks(),
        marks,
    )


def _snapshot_in_each_column(sampled: Curve, across: Axis) -> Rows:
    """A regular snapshot stands for the steps around it, and a spike's only for its own."""
    steps = sampled["step"]
    is_ordinary = np.isfinite(sampled["grad_norm"]) & ~sampled.where("action", "skip")
    is_ordinary &= ~(sampled.where("reason", "grad_spike") | sampled.where("reason", "loss_spike"))
    goes_on = np.append(False, ~is_ordinary[:-1])  # as in a run that has died
    places = (across.place(steps) * _WIDTH).clip(0, _WIDTH - 1)
    is_scheduled = np.array([sampled.is_scheduled(int(step)) for step in steps])
    regular = np.flatnonzero(is_scheduled & (is_ordinary | goes_on))
    regular = regular if regular.size else np.arange(len(steps))
    picks: Rows = regular[abs(np.arange(_WIDTH)[:, None] - places[regular]).argmin(axis=1)]
    step_width = int(_WIDTH / (across.high - across.low))
    for snapshot in np.setdiff1d(np.arange(len(steps)), regular):
        start = min(int(places[snapshot]), _WIDTH - 2)
        picks[start : start + max(step_width, 2)] = snapshot
    return picks
