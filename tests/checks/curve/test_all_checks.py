"""What holds for the checks of the curve together."""

import json
import math
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.guards import recipes
from pymonitor import MonitoredOptimizer, track
from tests.checks.curve.curves import (
    STEPS,
    findings_for,
    healthy,
    noise,
)
from tests.support import codes

HEALTHY = {
    "smooth": healthy(),
    "noisy": 4 + np.exp(-STEPS / 200) + noise(0.8),
    "staircase": 2 - 0.4 * (STEPS // 250) + noise(0.03),
    "negative": 1 - STEPS / 300 + noise(0.05),
    "rounded to zero": np.round(2 * np.exp(-STEPS / 40), 4),
    "converged": 3 + np.exp(-STEPS / 10),
    **{f"near zero {s}": (2 * np.exp(-STEPS / 50) + 0.005) * np.exp(noise(1, s)) for s in range(5)},
}


@pytest.mark.parametrize("loss", HEALTHY.values(), ids=HEALTHY)
def test_healthy_curve_raises_no_alarm(loss):
    assert codes(findings_for(loss, epoch=STEPS // 250), at_least="warning") == []


def test_blow_up_in_the_first_ten_steps():
    findings = findings_for([2.3, 2.2, 40, 1e4, 1e12, math.inf, math.nan, math.nan])
    assert [(f.code, f.step) for f in findings] == [
        ("divergence", 2),
        ("dead_run", 5),
        ("nonfinite", 5),
    ]
    assert {f.severity for f in findings} == {"error"}


@given(st.lists(st.tuples(st.floats(), st.floats(), st.integers(1, 40)), max_size=30))
def test_any_curve_gives_findings_that_are_strict_json(runs):
    rows = np.array([(loss, norm) for loss, norm, count in runs for _ in range(count)]).reshape(
        -1, 2
    )
    findings = findings_for(rows[:, 0], grad_norm=rows[:, 1], epoch=np.arange(len(rows)) // 7)
    json.dumps(list(map(asdict, findings)), allow_nan=False)
    assert all(0 <= finding.step < len(rows) for finding in findings)


@pytest.mark.parametrize("make", [recipes.classifier, recipes.batch_norm, recipes.negative_loss])
def test_healthy_run_gets_no_warning(make):
    scenario = make()
    optimizer = MonitoredOptimizer(
        scenario.optimizer(scenario.model, scenario.rate), scenario.model
    )
    for start in range(0, 400, 40):
        for batch in track(scenario.batches[start : start + 40], optimizer, progress=False):
            optimizer.zero_grad()
            (loss := scenario.loss(scenario.model, batch)).backward()
            optimizer.step(loss=loss)
    assert codes(optimizer.findings(), at_least="warning") == []
