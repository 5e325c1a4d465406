"""The program clips the gradients before the monitor sees them."""

from dataclasses import dataclass

import numpy as np

from pymonitor.diagnosis.curve import Curve, Flags, Floats
from pymonitor.diagnosis.evidence import Context, Evidence, Words, brought_up_to_date, words
from pymonitor.diagnosis.registry import Check
from pymonitor.diagnosis.view import RunView
from pymonitor.records import Severity

CHECK = Check(
    code="already_clipped",
    reads=("curve",),
    headline="gradients are clipped before they are measured",
    advice="Leave the clipping to the guard",
    role="symptom",
    precedence=290,
)


# To rule out chance takes this many norms, with so many of them at the ceiling.
_MIN_ROWS, _MIN_PINNED = 15, 10
# How far rounding leaves a clipped norm from the ceiling in float32, and in bfloat16.
_ROUNDING, _COARSE_ROUNDING = 2e-4, 0.015
# The highest norm is a number that someone typed if it is this close to one of three digits, or
# in bfloat16, to one of a single digit.
_TYPED, _COARSELY_TYPED = 2e-5, 0.011
# A hinge or an L1 loss over a few samples has fewer different norms than this.
_MANY_NORMS = 5
# One tensor's gradient can be a unit vector by nature, but several seldom add up to one. So a norm
# that is pinned on this share of the steps is clipped if no tensor has all of it.
_NEARLY_ALWAYS, _ALL_OF_THE_NORM = 0.9, 0.9999


@dataclass(frozen=True)
class AlreadyClipped(Evidence):
    ceiling: float
    share: float
    is_sure: bool
    is_guarded: bool

    def describe(self, context: Context) -> Words | None:
        if self.is_guarded and context.way_in != "wrapper":
            return None  # the cure would be to edit a program that was meant to stay as it is
        pinned = f"The gradient norm is pinned at {self.ceiling:g} on {self.share:.0%} of steps"
        return words(
            f"{pinned}, so the program clips before the norm is measured. That hides spikes and "
            "spreads a NaN to every tensor. Remove the"
            if self.is_sure
            else f"{pinned}. Some losses, such as L1, have a steady norm of their own. If instead "
            "the program clips before the norm is measured, which hides spikes, remove the",
            f"clipping and use {context.how_to_set('max_norm', self.ceiling)}.",
            ceiling=self.ceiling,
            share=self.share,
        )


def detect(run: RunView, earlier: list[AlreadyClipped]) -> list[AlreadyClipped]:
    return brought_up_to_date(earlier, map(_find, run.even_curves))


def _find(curve: Curve) -> AlreadyClipped | None:
    rows = np.flatnonzero(np.isfinite(curve["grad_norm"]))
    norms = curve["grad_norm"][rows]
    # Rounding leaves clipped norms a little apart, so identical ones are a constant gradient.
    if len(rows) < _MIN_ROWS or norms.max() <= 0 or (curve.is_guarded and np.ptp(norms) == 0):
        return None
    ceiling = float(f"{norms.max():.3g}")
    is_pinned, is_near = (
        norms > norms.max() * (1 - _ROUNDING),
        norms > ceiling * (1 - _COARSE_ROUNDING),
    )
    if abs(_one_digit(ceiling) / ceiling - 1) < _COARSELY_TYPED and is_near.mean() > 0.5:
        is_pinned, ceiling = is_near, _one_digit(ceiling)
    if is_pinned.sum() < _MIN_PINNED:
        return None
    is_sure = _is_clipping(curve, norms, is_pinned, ceiling)
    severity: Severity = "warning" if curve.is_guarded and is_sure else "info"
    step = curve.step_at(rows[is_pinned.argmax()])
    return AlreadyClipped(step, severity, ceiling, is_pinned.mean(), is_sure, curve.is_guarded)


def _is_clipping(curve: Curve, norms: Floats, is_pinned: Flags, ceiling: float) -> bool:
    """Whether the norm stops at a number that someone typed, and not at one of the loss's own."""
    if not (abs(norms.max() / ceiling - 1) < _TYPED or ceiling == _one_digit(ceiling)):
        return False
    if len(np.unique(np.round(norms[~is_pinned] / ceiling, 3))) >= _MANY_NORMS:
        return True
    whole = _ALL_OF_THE_NORM * norms[is_pinned].min()
    is_shared = any(0 < each.get("largest_norm", 0) < whole for each in curve.details.values())
    return is_shared and bool(is_pinned.mean() > _NEARLY_ALWAYS)


def _one_digit(number: float) -> float:
    return float(f"{number:.1g}")
