"""How many steps the guard skipped or clipped, and which of them a report names."""

from dataclasses import dataclass, field

import numpy as np

from pymonitor.diagnosis.curve import Curve

NAMED_STEPS = 5


@dataclass
class GuardCounts:
    skipped: int = 0
    clipped: int = 0
    first_skips: list[int] = field(default_factory=list)
    hardest_clips: list[tuple[float, int]] = field(default_factory=list)  # coefficient and step

    def add(self, curve: Curve) -> None:
        skips, clips = (np.flatnonzero(curve.where("action", each)) for each in ("skip", "clip"))
        self.skipped, self.clipped = self.skipped + len(skips), self.clipped + len(clips)
        self.first_skips += map(curve.step_at, skips[: NAMED_STEPS - len(self.first_skips)])
        coefficients = np.nan_to_num(curve["clip_coef"], nan=1)
        hardest = clips[coefficients[clips].argsort(kind="stable")[:NAMED_STEPS]]
        self.hardest_clips += ((coefficients[row], curve.step_at(row)) for row in hardest)
        self.hardest_clips = sorted(self.hardest_clips)[:NAMED_STEPS]
