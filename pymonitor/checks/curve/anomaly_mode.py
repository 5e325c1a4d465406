"""Autograd's anomaly detection was left on."""

from dataclasses import dataclass

import numpy as np

from pymonitor.diagnosis.evidence import Context, Evidence, Words, brought_up_to_date, words
from pymonitor.diagnosis.registry import Check
from pymonitor.diagnosis.view import RunView

CHECK = Check(
    code="anomaly_mode",
    reads=("curve",),
    headline="anomaly detection is slowing every step",
    advice="Turn it off",
    role="symptom",
    precedence=320,
)


@dataclass(frozen=True)
class AnomalyMode(Evidence):
    last_seen_step: int

    def describe(self, context: Context) -> Words:
        return words(
            "Autograd's anomaly detection is on. It records a traceback for every operation and "
            "checks every gradient, which makes each step much slower. Remove "
            "set_detect_anomaly(True): the monitor finds non-finite values without it.",
            last_seen_step=self.last_seen_step,
        )


def detect(run: RunView, earlier: list[AnomalyMode]) -> list[AnomalyMode]:
    curve = run.recent
    if not (rows := np.flatnonzero(curve["anomaly"] == 1)).size:
        return earlier
    now = AnomalyMode(curve.step_at(rows[0]), "warning", curve.step_at(rows[-1]))
    return brought_up_to_date(earlier, [now])
