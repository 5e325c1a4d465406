"""What the guard did to a log's steps, or what the default guard would have done."""

from dataclasses import dataclass, field, replace

import numpy as np

from pymonitor import _rule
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


def with_verdicts(curve: Curve) -> Curve:
    """Replays the guard's own rule. A row with no norm is given the last one that was finite."""
    norms = curve["grad_norm"]
    latest = np.maximum.accumulate(np.isfinite(norms) * np.arange(len(curve)))
    filled = np.where(curve.has("grad_norm"), norms, np.nan_to_num(norms[latest], nan=0, posinf=0))
    if not curve.has("grad_norm").any():
        filled[:] = 1
    steps = np.stack([filled, curve["loss"], curve.has("loss")], axis=1, dtype=np.float64)
    verdicts = np.empty_like(steps)
    _rule.replay(steps, verdicts)
    if curve.is_watched:  # only the run itself could tell a loss scaler's overflow
        is_overflow = curve.where("reason", "overflow")
        verdicts[is_overflow, 1] = curve["reason"][is_overflow]
    columns = dict(zip(("action", "reason", "clip_coef"), verdicts.T, strict=True))
    return replace(curve, columns=curve.columns | columns)
