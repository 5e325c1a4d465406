"""A hook is registered again and again, and never removed."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="hook_leak",
    reads=("curve",),
    headline="hooks are piling up",
    advice="Register each hook once",
    role="symptom",
    precedence=300,
)


def detect(curve: Curve) -> Iterator[Finding]:
    rows = np.flatnonzero(curve.has("hooks"))
    hooks = curve["hooks"][rows]
    changes = np.diff(hooks)
    if (changes > 0).sum() < 2 or (changes < 0).any() or hooks[-1] - hooks[0] < 8:
        return
    last = curve.step_at(rows[-1])
    where = curve.details.get(last, {}).get("hooked", "one tensor or module")
    yield found(
        "hook_leak",
        "warning",
        curve.step_at(rows[(changes > 0).argmax()]),
        f"The hooks on {where} have grown from {hooks[0]:.0f} to {hooks[-1]:.0f} by step {last}, "
        "and each runs on every step. Register hooks once, before the loop, or call remove() on "
        "the handle.",
        where=where,
        hooks=int(hooks[-1]),
    )
