"""The program clips the gradients before the monitor sees them."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.curve import Curve, Flags, Floats
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="already_clipped",
    reads=("curve",),
    headline="gradients are clipped before they are measured",
    advice="Use Policy(max_norm=)",
    role="symptom",
    precedence=290,
)


def detect(curve: Curve) -> Iterator[Finding]:
    rows = np.flatnonzero(np.isfinite(curve["grad_norm"]))
    norms = curve["grad_norm"][rows]
    # Rounding leaves clipped norms a little apart, so identical ones are a constant gradient.
    if len(rows) < 15 or norms.max() <= 0 or (curve.is_guarded and np.ptp(norms) == 0):
        return
    ceiling = float(f"{norms.max():.3g}")
    is_pinned = norms > norms.max() * (1 - 2e-4)
    is_round = abs(float(f"{ceiling:.1g}") / ceiling - 1) < 0.011
    if is_round and (is_near := norms > ceiling * 0.985).mean() > 0.5:
        is_pinned, ceiling = is_near, float(f"{ceiling:.1g}")  # bfloat16 rounds more coarsely
    if is_pinned.sum() < max(10, len(rows) / 20):
        return
    is_sure = _is_clipping(curve, norms, is_pinned, ceiling)
    message = f"The gradient norm is pinned at {ceiling:g} on {is_pinned.mean():.0%} of steps"
    if is_sure:
        message += (
            ", so the program clips before the norm is measured. That hides spikes and spreads a "
            "NaN to every tensor. Remove the clipping"
        )
    else:
        message += (
            ". Some losses, such as L1, have a steady norm of their own. If instead the program "
            "clips before the norm is measured, which hides spikes, remove the clipping"
        )
    yield found(
        "already_clipped",
        "warning" if curve.is_guarded and is_sure else "info",
        curve.step_at(rows[is_pinned.argmax()]),
        f"{message} and pass policy=Policy(max_norm={ceiling:g}).",
        ceiling=ceiling,
        share=is_pinned.mean(),
    )


def _is_clipping(curve: Curve, norms: Floats, is_pinned: Flags, ceiling: float) -> bool:
    """Whether the norm stops at a number that someone typed, and not at one of the loss's own."""
    if not (abs(norms.max() / ceiling - 1) < 2e-5 or ceiling == float(f"{ceiling:.1g}")):
        return False
    # A hinge or an L1 loss over a few samples has only a few norms.
    sizes_below = np.unique(np.round(norms[~is_pinned] / ceiling, 3))
    # One tensor's gradient can be a unit vector by nature, but several seldom add up to one.
    largest = [detail.get("largest_norm", 0) for detail in curve.details.values()]
    is_shared = any(0 < norm < 0.9999 * norms[is_pinned].min() for norm in largest)
    return len(sizes_below) >= 5 or (is_shared and bool(is_pinned.mean() > 0.9))
