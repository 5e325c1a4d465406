"""What the updates and the gradients say of why a loss does not fall."""

from typing import Literal, NamedTuple

import numpy as np

from pymonitor.diagnosis.curve import Curve, Floats
from pymonitor.diagnosis.dead_layers import ZERO_INIT, DeadLayers
from pymonitor.diagnosis.guessing import FEWEST_LOOKS
from pymonitor.diagnosis.losses import Losses, block_medians

Cause = Literal[
    "rate_too_low", "rate_too_high", "no_signal", "dead_units", "no_gradient", "unknown"
]

# Sound runs move a weight by up to the first share of its norm in a step. The second replaces it
# within a few steps.
_SOUND_UPDATE, _HIGH_UPDATE = 0.05, 0.2
# Weights that have moved by less than the first share in all are still those that were drawn. The
# second and the third can hardly have changed the loss, with and without a steady direction.
_LITTLE_MOVEMENT, _VERY_LITTLE_MOVEMENT, _NO_MOVEMENT = 0.1, 0.02, 0.001
# Mean cosines of successive gradients. Momentum's swings alone bring up to the second.
_AGREES, _CLEARLY_AGREES, _STANDARD_ERRORS = 0.05, 0.15, 2
# Units have died if this share of the gradient's elements is 0, and only the second was at first.
_MOSTLY_ZERO, _ZERO_AT_FIRST = 0.95, 0.75
# The loss blew up if so many in a row were this many times the first, which no one batch does.
_BLOWN_UP_ROWS, _BLOWN_UP = 5, 2
_MEASUREMENTS = 100  # of the weights, which are enough to add their updates up


class Signs(NamedTuple):
    """A figure is NaN if it was not measured."""

    rate: float  # the highest
    is_rate_rising: bool
    largest_update: float  # in one step, as a share of the weight, for the typical tensor
    movement: float  # what such updates could have added up to
    agreement: float
    does_agree: bool
    has_blown_up: bool
    has_lost_units: bool
    has_no_gradient: bool
    layers: DeadLayers | None

    @property
    def has_high_update(self) -> bool:
        return self.largest_update > _HIGH_UPDATE

    @property
    def cause(self) -> Cause:
        is_damaged = self.has_blown_up or self.has_lost_units
        if self.has_high_update or (is_damaged and self.largest_update > _SOUND_UPDATE):
            return "rate_too_high"
        if self.has_no_gradient:
            return "no_gradient"
        if self.layers:
            return "dead_units" if self.layers.has_no_output else "no_gradient"
        if self.has_lost_units:
            return "dead_units"
        if self.movement < (_LITTLE_MOVEMENT if self.does_agree else _NO_MOVEMENT):
            return "rate_too_low"
        could_have_learned = self.movement > _LITTLE_MOVEMENT and not self.has_blown_up
        is_gentle = self.largest_update < _SOUND_UPDATE and self.agreement < _CLEARLY_AGREES
        is_aimless = is_gentle or (self.agreement > -_CLEARLY_AGREES and not self.does_agree)
        return "no_signal" if could_have_learned and is_aimless else "unknown"

    @property
    def is_sure(self) -> bool:
        """Whether it rules out a run that has converged, with no blind guess to compare with."""
        if self.cause == "rate_too_low":
            is_steady = self.does_agree and self.agreement > _CLEARLY_AGREES
            return is_steady and self.movement < _VERY_LITTLE_MOVEMENT
        return self.has_no_gradient or (self.has_high_update and self.has_blown_up)

    @property
    def is_warming_up(self) -> bool:
        """Then the rate is meant to be low."""
        return self.is_rate_rising and self.cause in ("rate_too_low", "unknown")


def read(curve: Curve, losses: Losses, layers: DeadLayers | None, has_no_gradient: bool) -> Signs:
    steps, updates = typical_updates(curve)
    stretches = np.diff(steps, append=curve.step_at(-1) + 1)
    at_most = np.fmax(updates, np.append(updates[1:], np.nan))
    looks, rates = curve.take(curve.has("agreement")), curve["lr"][curve.has("lr")]
    # At first even labels with no signal teach something, which is how common each class is.
    cosines, zeros = looks["agreement"][len(looks) // 3 :], looks["zero_gradients"]
    agreement, error = np.nan, np.nan
    if len(cosines) >= FEWEST_LOOKS:
        agreement, error = float(cosines.mean()), cosines.std() / np.sqrt(len(cosines))
    has_lost_units = len(zeros) and zeros[0] < _ZERO_AT_FIRST and zeros[-3:].min() > _MOSTLY_ZERO
    peak = block_medians(losses.values, _BLOWN_UP_ROWS).max()
    return Signs(
        rate=float(np.fmax.reduce(rates, initial=np.nan)),
        is_rate_rising=bool(len(rates) and rates[-1] > rates[len(rates) * 3 // 4]),
        largest_update=float(np.fmax.reduce(updates, initial=np.nan)),
        movement=float(np.nansum(at_most * stretches)) if np.isfinite(updates).any() else np.nan,
        agreement=agreement,
        does_agree=bool(agreement > max(_AGREES, _STANDARD_ERRORS * error)),
        has_blown_up=bool(peak > _BLOWN_UP * losses.first_level > 0),
        has_lost_units=bool(has_lost_units),
        has_no_gradient=has_no_gradient,
        layers=layers,
    )


def typical_updates(curve: Curve) -> tuple[list[int], Floats]:
    """Leaves out biases and what began at 0, for which any update is many times the norm."""
    steps, names, ratios = curve.by_layer("update_ratios", at_most=_MEASUREMENTS)
    _, first_names, norms = curve.by_layer("weight_norms", at_most=1)
    drawn = {
        name for name, norm in zip(first_names, norms.ravel(), strict=True) if norm > ZERO_INIT
    }
    weights = ratios[np.array([n in drawn and not n.endswith("bias") for n in names], bool)]
    return steps, np.array([_median_of_moved(column) for column in weights.T])


def _median_of_moved(ratios: Floats) -> float:
    moved = ratios[np.isfinite(ratios) & (ratios > 0)]
    return float(np.median(moved)) if len(moved) else 0.0 if (ratios == 0).any() else np.nan
