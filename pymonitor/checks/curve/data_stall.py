"""The program spends its time waiting for the loader."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="data_stall",
    reads=("curve",),
    headline="much of the time goes into waiting for data",
    advice="Speed up the loader",
    role="symptom",
    precedence=330,
)

# Below this, a wait is Python's own overhead around a toy model, and workers would not help.
_NOTICEABLE_SECONDS = 2e-3


def detect(curve: Curve) -> Iterator[Finding]:
    rows = np.flatnonzero(curve.has("wait") & curve.has("seconds"))
    if len(rows) < 10:
        return
    waits = curve["wait"][rows]
    share = min(waits.sum() / curve["seconds"][rows].sum(), 1)
    opens_epoch = np.diff(curve["epoch"], prepend=np.nan)[rows] != 0
    within_epochs = waits[~opens_epoch].sum()
    if not share > 0.15 or (within_epochs < _NOTICEABLE_SECONDS * len(rows) and waits.sum() < 10):
        return
    # One or two long waits in a short run may be a busy machine's doing.
    is_steady = np.sort(waits)[:-2].sum() > waits.sum() / 2 or waits.sum() >= 10
    advice = (
        "Most of it is at the start of each epoch: pass persistent_workers=True."
        if within_epochs < waits.sum() / 2
        else "Give the loader more workers, or do its decoding ahead of time."
    )
    yield found(
        "data_stall",
        "warning" if share > 1 / 3 and is_steady else "info",
        curve.step_at(rows[(waits >= waits.mean() / 2).argmax()]),
        f"{share:.0%} of the time goes into waiting for data, {1000 * waits.mean():.3g} ms a step. "
        f"{advice}",
        share=share,
        wait_seconds=waits.mean(),
    )
