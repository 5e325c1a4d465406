"""Whether the learning rate went up just before the loss did. It makes no finding of its own."""

from typing import NamedTuple

import numpy as np

from pymonitor.checks.curve.excursions import Series

# Momentum and Adam's averages take about this long to pass a new rate on to the loss.
_LAG_ROWS = 20
_LONGEST_CLIMB = 5000
# Every warm-up doubles the rate in its first steps.
_FIRST_ROWS = 5


class RateChange(NamedTuple):
    step: int
    before: float
    after: float
    is_jump: bool
    is_restart: bool  # the run has been at this rate before

    def describe(self) -> str:
        rates = f"from {self.before:.3g} to {self.after:.3g}"
        if self.is_restart:
            return (
                f"The learning rate had gone back up {rates} by step {self.step}, as at a restart "
                "of its schedule, which is the likely cause."
            )
        if self.is_jump:
            return f"The learning rate jumped {rates} at step {self.step}, the likely cause."
        return f"The learning rate had been climbing, {rates}, which may be the cause."

    def evidence(self) -> dict[str, float]:
        return {"lr_step": self.step, "lr_before": self.before, "lr_after": self.after}


def before(series: Series, start: int, slack: int = 0) -> RateChange | None:
    """`slack` is how many rows later than `start` the loss may really have begun to rise."""
    curve = series.curve
    if "lr" not in curve.columns or start <= _FIRST_ROWS:
        return None
    # A step's own rate comes too late to change its loss, unless steps are missing from the log.
    has_gap = curve.step_at(start) - curve.step_at(start - 1) > 1
    # A row of another program's log may stand for hundreds of steps, or for an epoch.
    is_by_epoch = "epoch" in curve.columns and curve["epoch"][start] == curve["step"][start]
    lag = 2 if (has_gap or is_by_epoch) and "time" not in curve.columns else _LAG_ROWS
    rates, first = curve["lr"], max(start - lag, _FIRST_ROWS)
    recent = rates[first - 1 : start + slack + has_gap]
    if not (np.isfinite(recent).all() and (np.diff(recent) > 0).any()):
        return None
    top = first + int(np.where(np.diff(recent) > 0, recent[1:], -np.inf).argmax())
    earliest = max(top - _LONGEST_CLIMB, 0)
    lower = np.flatnonzero(rates[earliest:top] <= rates[top] / 2)
    if not lower.size:
        return None
    low = earliest + int(lower[-1])
    is_restart = bool(series.highest_rates[low] >= 0.9 * rates[top])
    return RateChange(
        curve.step_at(top), float(rates[low]), float(rates[top]), low == top - 1, is_restart
    )
