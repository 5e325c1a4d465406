import math

import numpy as np

from tests.checks.curve.curves import (
    STEPS,
    findings_for,
    guarded,
    healthy,
    jitter,
    noise,
)


def test_zero_loss_while_gradients_flow_and_a_lone_infinite_norm_are_no_errors():
    loss, norms = healthy(), np.exp(noise(0.5))
    loss[500:], norms[100] = 0, math.inf
    assert [(f.code, f.severity) for f in findings_for(loss, grad_norm=norms)] == [
        ("nonfinite", "info")
    ]


def test_each_origin_is_one_finding_with_all_its_steps():
    loss = np.where(np.isin(STEPS, [100, 200, 300]), math.nan, healthy())
    norms = np.where(STEPS == 400, math.inf, jitter(0))
    findings = guarded(loss, details={200: {"input": "batch[0]"}}, grad_norm=norms)
    assert {f.evidence["origin"]: f.evidence["steps"] for f in findings} == {
        "loss": [100, 300],
        "input": [200],
        "gradient": [400],
    }
    assert {f.severity for f in findings} == {"warning"}


def test_overflow_that_a_loss_scaler_skips_is_no_finding():
    norms, reasons = np.where(STEPS == 400, math.inf, jitter(0)), [None] * len(STEPS)
    reasons[400] = "overflow"
    assert guarded(healthy(), grad_norm=norms, reason=reasons) == []
