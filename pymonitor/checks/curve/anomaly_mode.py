"""Autograd's anomaly detection was left on."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="anomaly_mode",
    reads=("curve",),
    headline="anomaly detection is slowing every step",
    advice="Turn it off",
    role="symptom",
    precedence=320,
)


def detect(curve: Curve) -> Iterator[Finding]:
    if (rows := np.flatnonzero(curve["anomaly"] == 1)).size:
        yield found(
            "anomaly_mode",
            "warning",
            curve.step_at(rows[0]),
            "Autograd's anomaly detection is on. It records a traceback for every operation and "
            "checks every gradient, which makes each step much slower. Remove "
            "set_detect_anomaly(True): the monitor finds non-finite values without it.",
            last_seen_step=curve.step_at(rows[-1]),
        )
