"""The figures on the progress bar, kept from drained records so that showing them is no wait."""

import math
from collections.abc import Sequence

from pymonitor.records import StepRecord

_SMOOTHED_STEPS = 20


class ProgressStats:
    def __init__(self) -> None:
        self._latest: list[StepRecord] = []
        self._skipped = self._clipped = 0

    def add(self, records: Sequence[StepRecord]) -> None:
        actions = [record.action for record in records]
        self._skipped += actions.count("skip")
        self._clipped += actions.count("clip")
        self._latest = [*self._latest, *records[-_SMOOTHED_STEPS:]][-_SMOOTHED_STEPS:]

    def __str__(self) -> str:
        if not (latest := self._latest):
            return ""
        parts = []
        if losses := [record.loss for record in latest if record.loss is not None]:
            finite = list(filter(math.isfinite, losses)) or losses
            parts.append(f"loss {sum(finite) / len(finite):.4g}")
        parts.append(f"norm {latest[-1].grad_norm:.3g}")
        return ", ".join([*parts, f"skipped {self._skipped}", f"clipped {self._clipped}"])
