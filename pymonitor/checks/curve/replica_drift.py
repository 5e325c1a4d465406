"""Ranks that should hold the same weights do not."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="replica_drift",
    reads=("curve",),
    headline="the ranks do not hold the same weights",
    advice="Find what makes them differ",
    role="cause",
    precedence=40,
)

_IDENTICAL = 1e-12
_FROM_THE_START = (
    "They differed before the first update. Seed every rank alike before building the model, load "
    "a checkpoint on all of them, and put every trained parameter inside the DDP wrapper."
)
_ALL = (
    "Their gradients are probably not averaged. Call the DDP wrapper and not its .module, and keep "
    "the last backward pass of a step out of no_sync(). Also check that every rank has the same "
    "learning rate and clips alike."
)
_SOME = (
    "The others agree. Check that these are inside the DDP wrapper and were trainable when it was "
    "built, and that no rank changes them, their gradients or their learning rate on its own."
)


def detect(curve: Curve) -> Iterator[Finding]:
    rows = np.flatnonzero(curve.has("drifted"))
    has_drifted = curve["drifted"][rows] > 0
    if not has_drifted.any():
        return
    first = int(has_drifted.argmax())
    if (curve["drift"][rows[first:]] < _IDENTICAL).any():
        return  # something brings them together again, as local SGD does
    row = rows[first]
    # Adam's first update is only the gradient's sign, which the ranks may share by chance.
    widest = max(rows[first : first + 3], key=lambda each: curve["drifted"][each])
    step = curve.step_at(row)
    drifted, compared = int(curve["drifted"][widest]), int(curve["compared"][widest])
    name, drift = curve.details.get(step, {}).get("drifted_most"), curve["drift"][row]
    agreed_at = curve.step_at(rows[first - 1]) if first else None
    since = "" if agreed_at is None else f" They agreed at step {agreed_at}."
    cause = _FROM_THE_START if step == 0 else _ALL if drifted > 0.75 * compared else _SOME
    yield found(
        "replica_drift",
        "warning",
        step,
        f"The ranks hold different values of {drifted} of {compared} replicated parameters, most "
        f"of all {name}, by roughly {drift:.1g} of its norm.{since} So each rank trains a model of "
        f"its own. {cause} If the ranks average their weights now and then by design, mute this.",
        parameter=name,
        drift=drift,
        parameters=drifted,
        compared=compared,
        agreed_at=agreed_at,
    )
