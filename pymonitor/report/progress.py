"""How far a run has come: its loss, its held-out loss, and its rewinds."""

from typing import NamedTuple

import numpy as np

from pymonitor.diagnosis.offline import Report
from pymonitor.formats.logs.columns import Series
from pymonitor.formats.logs.names import is_held_out_loss, without_split
from pymonitor.formats.logs.table import Fit


class Ends(NamedTuple):
    first: float
    last: float

    @property
    def has_fallen(self) -> bool:
        return -np.inf < self.last < self.first - abs(self.first) / 50


class HeldOut(NamedTuple):
    series: Series
    lowest: float
    lowest_step: int
    has_risen: bool  # clearly, and not for one evaluation alone


class Rewind(NamedTuple):
    from_step: int
    to_step: int
    kept: bool


def ends_of_loss(fit: Fit) -> Ends | None:
    """Medians, since one batch says little. The first is of few, since a loss falls fast then."""
    losses = fit.curve["loss"][fit.curve.has("loss")].clip(-1e150, 1e150)
    if not len(losses):
        return None
    tail = losses[-min(len(losses) // 20 + 1, 1000) :]
    head = losses[np.isfinite(losses)][: min(len(tail), 3)]
    first, last = (np.sort(part)[len(part) // 2] if len(part) else np.nan for part in (head, tail))
    end = fit.curve["loss"][fit.curve.has("loss")][-1]
    return Ends(float(first), float(last if np.isfinite(end) or fit.curve.is_guarded else end))


def held_out_loss(fit: Fit) -> HeldOut | None:
    """Preferably one that is named like the training loss, and is not a test set's."""
    losses = [s for s in fit.metrics if is_held_out_loss(s.name)]
    if not (losses := [series for series in losses if np.isfinite(series.values).any()]):
        return None
    own = without_split(fit.loss_name)
    series = min(
        losses, key=lambda s: (without_split(s.name) != own, "test" in s.name.lower(), len(s.name))
    )
    values = np.where(np.isfinite(series.values), series.values.clip(-1e150, 1e150), np.inf)
    best = int(values.argmin())
    finite = values[np.isfinite(values)]
    noise = np.median(np.abs(np.diff(finite[len(finite) // 2 :]))) if len(finite) > 20 else 0
    rise = values[-2:].min() - values[best]
    has_risen = np.inf > rise > max(abs(values[best]) / 10, 3 * noise)
    return HeldOut(series, float(values[best]), int(series.steps[best]), bool(has_risen))


def rewinds(report: Report) -> list[Rewind]:
    found = (f.evidence for f in (*report.findings, *report.muted) if f.code == "rewind")
    return [
        Rewind(each["from_step"], each["to_step"], bool(each.get("kept")))
        for each in found
        if all(is_step(each.get(name)) for name in ("from_step", "to_step"))
    ]


def is_step(value: object) -> bool:
    """Evidence may come from a file."""
    return type(value) is int and abs(value) < 2**53
