"""Whether the learning rate went up just before the loss did, or was too high from the start."""

from typing import NamedTuple

import numpy as np

from pymonitor.diagnosis.evidence import Words, words
from pymonitor.diagnosis.learning_signs import typical_updates
from pymonitor.diagnosis.losses import FIRST_ROWS, Losses

# Momentum and Adam's averages take about this long to pass a new rate on to the loss.
_LAG_ROWS = 20
# A row of another program's log may stand for hundreds of steps, or for an epoch.
_LAG_OF_COARSE_ROWS = 2
# The rate must have grown by this factor, within so many rows. A slower climb is no event.
_GROWTH, _LONGEST_CLIMB = 2, 5000
# Every warm-up doubles the rate in its first steps.
_WARM_UP_ROWS = 5
# A schedule that restarts comes back to within this share of a rate that it has had.
_AS_HIGH = 0.9
# An update that is larger than its weight leaves nothing of the initialisation.
_HUGE_UPDATE = 1


class RateChange(NamedTuple):
    step: int
    before: float
    after: float
    is_jump: bool
    is_restart: bool  # the run has been at this rate before

    @property
    def is_likely_cause(self) -> bool:
        return self.is_jump or self.is_restart

    def describe(self) -> Words:
        rates = f"from {self.before:.3g} to {self.after:.3g}"
        if self.is_restart:
            sentence = (
                f"The learning rate had gone back up {rates} by step {self.step}, as at a restart "
                "of its schedule, which is the likely cause."
            )
        elif self.is_jump:
            sentence = f"The learning rate jumped {rates} at step {self.step}, the likely cause."
        else:
            sentence = f"The learning rate had been climbing, {rates}, which may be the cause."
        return words(sentence, lr_step=self.step, lr_before=self.before, lr_after=self.after)


class FirstUpdates(NamedTuple):
    """They were larger than the weights, at a rate that alone decides their size."""

    rate: float
    ratio: float

    def describe(self) -> Words:
        return words(
            f"The learning rate, {self.rate:.3g}, is far too high: one of the first updates was "
            f"{self.ratio:,.1f} times as large as a typical weight. Lower it.",
            lr=self.rate,
            update_ratio=self.ratio,
        )


def too_high_at_first(losses: Losses, start: int) -> FirstUpdates | None:
    """Under SGD, large inputs make large updates too, so only Adam's show the rate to be wrong."""
    curve = losses.curve.take(slice(start + 1))
    if start >= FIRST_ROWS or not (curve.has("scale_invariant").any() and curve.has("lr").all()):
        return None
    _, typical = typical_updates(curve)
    ratio = typical[np.isfinite(typical)].max(initial=0)
    return FirstUpdates(float(curve["lr"].max()), float(ratio)) if ratio > _HUGE_UPDATE else None


def before(losses: Losses, start: int, slack: int = 0) -> RateChange | None:
    """`slack` is how many rows later than `start` the loss may really have begun to rise."""
    curve = losses.curve
    # A step's own rate comes too late to change its loss, unless steps are missing from the log.
    has_gap = curve.step_at(start) - curve.step_at(start - 1) > 1
    is_by_epoch = curve["epoch"][start] == curve["step"][start]
    is_coarse = (has_gap or is_by_epoch) and "time" not in curve.columns
    first = max(start - (_LAG_OF_COARSE_ROWS if is_coarse else _LAG_ROWS), _WARM_UP_ROWS)
    rates = curve["lr"]
    recent = rates[first - 1 : start + slack + has_gap]
    if not (np.isfinite(recent).all() and (np.diff(recent) > 0).any()):
        return None
    top = first + int(np.where(np.diff(recent) > 0, recent[1:], -np.inf).argmax())
    earliest = max(top - _LONGEST_CLIMB, 0)
    lower = np.flatnonzero(rates[earliest:top] <= rates[top] / _GROWTH)
    if not lower.size:
        return None
    low = earliest + int(lower[-1])
    is_jump = low == top - 1 and bool(curve.spans()[top] == 1)
    is_restart = bool(losses.highest_rates[low] >= _AS_HIGH * rates[top])
    return RateChange(curve.step_at(top), float(rates[low]), float(rates[top]), is_jump, is_restart)
