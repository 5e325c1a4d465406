import math

import numpy as np
import pytest
import torch
from torch import optim

from pymonitor import MonitoredOptimizer
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.engine import findings_of
from tests.checks.curve.curves import (
    STEPS,
    findings_for,
    healthy,
    jitter,
    noise,
    ramp,
)
from tests.checks.curve.networks import network
from tests.support import codes, only


def test_explosion_that_settles_at_chance_is_a_dead_run():
    loss = math.log(10) + noise(0.01)
    loss[:4] = 30, 900, 4e5, 12
    assert only(findings_for(loss), "dead_run").evidence["kind"] == "collapsed"


@pytest.mark.parametrize("norm", [None, 0, math.nan])
def test_loss_that_freezes_is_a_dead_run(norm):
    loss, norms = healthy(), np.exp(noise(0.1))
    loss[500:], norms[500:] = 0, norm
    finding = only(findings_for(loss, **({} if norm is None else {"grad_norm": norms})), "dead_run")
    assert (finding.severity, finding.step) == ("error", 500)


@pytest.mark.parametrize("steps", [3, 8, 200])
def test_hinge_loss_that_reaches_zero_has_fitted(steps):
    loss = 1 - ramp(0, steps)
    assert findings_for(loss, grad_norm=(loss > 0) * (1 + loss)) == []


def test_negated_reward_that_reaches_its_best_has_fitted():
    assert findings_for(-20 - 480 * ramp(0, 100)) == []


def test_wait_for_a_sparse_reward_is_dead_only_once_it_is_far_longer_than_before():
    loss = ((STEPS < 10) | ((STEPS >= 60) & (STEPS < 77))) * 0.1
    assert "dead_run" not in codes(findings_for(loss[:140], grad_norm=loss[:140]))
    assert only(findings_for(loss, grad_norm=loss), "dead_run").step == 77


@pytest.mark.parametrize("first", [1, 100])
def test_units_that_die_after_a_good_fit(first):
    loss = np.where(STEPS < 600, 0.001 + first * np.exp(-STEPS / 30), 1) * jitter(0)
    finding = only(findings_for(loss, grad_norm=(STEPS < 600) * jitter(1)), "dead_run")
    assert (finding.severity, finding.step) == ("error", 600)


@pytest.mark.parametrize(
    ("reason", "skips", "is_dead"),
    [
        ("nonfinite_grad", 9, False),
        ("nonfinite_grad", 10, True),
        ("overflow", 29, False),
        ("overflow", 30, True),
    ],
)
def test_loss_scaler_gets_longer_than_other_skips_to_find_its_scale(reason, skips, is_dead):
    rows = [
        {"step": s, "loss": 1 / (1 + s), "action": "skip", "reason": reason} for s in range(skips)
    ]
    assert ("dead_run" in codes(findings_of(Curve.of_steps(rows)))) == is_dead


def test_optimizer_that_is_left_on_an_old_model_is_named():
    old, new = network(), network()
    with MonitoredOptimizer(optim.Adam(old.parameters()), old) as optimizer:
        for step in range(110):
            loss = (old if step < 30 else new)(torch.randn(8, 16)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step(loss=loss)
    finding = only(optimizer.findings(), "dead_run")
    assert (finding.step, "was left on an old model" in finding.message) == (30, True)
