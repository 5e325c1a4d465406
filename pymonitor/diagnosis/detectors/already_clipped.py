"""The program clips the gradients before the monitor sees them."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.finding import found
from pymonitor.formats.curve import Curve
from pymonitor.records import Finding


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
    yield found(
        "already_clipped",
        "warning" if curve.is_guarded else "info",
        curve.step_at(rows[is_pinned.argmax()]),
        f"The gradient norm is pinned at {ceiling:g} on {is_pinned.mean():.0%} of steps, so the "
        "program clips before the norm is measured. That hides spikes and spreads a NaN to every "
        f"tensor. Remove the clipping and pass policy=Policy(max_norm={ceiling:g}).",
        ceiling=ceiling,
        share=is_pinned.mean(),
    )
