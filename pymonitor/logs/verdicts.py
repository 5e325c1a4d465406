"""What the guard did to a log's steps, or what the default guard would have done."""

from dataclasses import replace

import numpy as np

from pymonitor import _rule
from pymonitor.diagnosis.curve import Curve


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
