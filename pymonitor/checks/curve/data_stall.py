"""The program spends its time waiting for the loader."""

from dataclasses import dataclass

import numpy as np

from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.evidence import Context, Evidence, Words, brought_up_to_date, words
from pymonitor.diagnosis.registry import Check
from pymonitor.diagnosis.view import RunView

CHECK = Check(
    code="data_stall",
    reads=("curve",),
    headline="much of the time goes into waiting for data",
    advice="Speed up the loader",
    role="symptom",
    precedence=330,
)


# Fewer waits are mostly the loader's start.
_MIN_ROWS = 10
# Of the time. A prefetching loader costs less than the first, and the second is worth a fix.
_NOTABLE_SHARE, _GRAVE_SHARE = 0.15, 1 / 3
# Below this, a wait is Python's own overhead around a toy model, and workers would not help.
_NOTICEABLE_SECONDS = 2e-3
# So much waiting in all is noticed however it is spread.
_LONG_SECONDS = 10
# So few long waits in a short run may be a busy machine's doing.
_CHANCE_WAITS = 2


@dataclass(frozen=True)
class DataStall(Evidence):
    share: float
    wait_seconds: float
    is_between_epochs: bool

    def describe(self, context: Context) -> Words:
        return words(
            f"{self.share:.0%} of the time goes into waiting for data, "
            f"{1000 * self.wait_seconds:.3g} ms a step.",
            "Most of it is at the start of each epoch: pass persistent_workers=True."
            if self.is_between_epochs
            else "Give the loader more workers, or do its decoding ahead of time.",
            share=self.share,
            wait_seconds=self.wait_seconds,
        )


def detect(run: RunView, earlier: list[DataStall]) -> list[DataStall]:
    return brought_up_to_date(earlier, [_find(run.recent)])


def _find(curve: Curve) -> DataStall | None:
    rows = np.flatnonzero(curve.has("wait") & curve.has("seconds"))
    if len(rows) < _MIN_ROWS:
        return None
    waits = curve["wait"][rows]
    share = min(waits.sum() / curve["seconds"][rows].sum(), 1)
    opens_epoch = np.diff(curve["epoch"], prepend=np.nan)[rows] != 0
    within_epochs, is_long = waits[~opens_epoch].sum(), waits.sum() >= _LONG_SECONDS
    is_noticeable = is_long or within_epochs >= _NOTICEABLE_SECONDS * len(rows)
    if not (share > _NOTABLE_SHARE and is_noticeable):
        return None
    is_steady = is_long or np.sort(waits)[:-_CHANCE_WAITS].sum() > waits.sum() / 2
    return DataStall(
        curve.step_at(rows[(waits >= waits.mean() / 2).argmax()]),
        "warning" if share > _GRAVE_SHARE and is_steady else "info",
        share,
        waits.mean(),
        is_between_epochs=within_epochs < waits.sum() / 2,
    )
