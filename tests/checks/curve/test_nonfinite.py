import math

import numpy as np

from tests.checks.curve.curves import findings_for, healthy, noise


def test_zero_loss_while_gradients_flow_and_a_lone_infinite_norm_are_no_errors():
    loss, norms = healthy(), np.exp(noise(0.5))
    loss[500:], norms[100] = 0, math.inf
    assert [(f.code, f.severity) for f in findings_for(loss, grad_norm=norms)] == [
        ("nonfinite", "info")
    ]
