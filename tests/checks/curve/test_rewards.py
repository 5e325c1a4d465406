"""A policy whose trainer leaves out what it cannot learn from, so that its loss is 0."""

import math

import numpy as np
import pytest

from pymonitor.compat.transformers import logged_scalars
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.engine import findings_of
from tests.support import codes, only

STEPS = 200


def findings_for(reward_at, is_idle, every=1, noise=0.05):
    """The reward of a step is logged after it, and so comes with the next."""
    draw = np.random.default_rng(0)
    rows = [
        {
            "step": step,
            "loss": 0.0 if is_idle(step) else draw.normal(0, noise),
            "grad_norm": 0.0 if is_idle(step) else draw.uniform(0.8, 1.2),
            "action": "apply",
        }
        for step in range(STEPS)
    ]
    for step in range(every, STEPS, every):
        rows[step]["metrics"] = {"rewards/format/mean": 0.5, "reward": reward_at(step - 1)}
    return findings_of(Curve.of_steps(rows))


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize(
    ("reward", "severity", "cause"),
    [
        (0.0, "error", "equal_rewards"),
        (1.0, "info", "equal_rewards"),
        ("NaN", "error", "nonfinite_reward"),
    ],
)
def test_rewards_that_no_longer_differ(reward, severity, cause, every):
    found = findings_for(lambda s: reward if s >= 95 else 0.2 + s / 200, lambda s: s >= 95, every)
    finding = only(found, "dead_run")
    assert (finding.step, finding.severity, finding.evidence["cause"]) == (95, severity, cause)


def test_loss_of_zero_beside_a_live_gradient_is_no_pause():
    found = findings_for(lambda s: 0.5 if s < 150 else 0.0, lambda s: s >= 150, noise=0)
    assert only(found, "dead_run").step == 150


def test_reward_that_was_always_the_same_is_not_mastered():
    finding = only(findings_for(lambda s: 1.0, lambda s: True), "dead_run")
    assert (finding.severity, finding.evidence["cause"]) == ("error", "equal_rewards")


def test_rewards_that_differ_are_not_called_equal():
    finding = only(findings_for(lambda s: s % 3, lambda s: True), "dead_run")
    assert finding.evidence["cause"] == "unknown"


@pytest.mark.parametrize(("reward", "is_idle"), [("-Infinity", False), ("NaN", True)])
def test_reward_that_is_not_finite_is_named(reward, is_idle):
    found = findings_for(lambda s: reward if s == 50 else 0.5, lambda s: is_idle and s == 50)
    finding = only(found, "nonfinite")
    assert (finding.step, finding.evidence["origin"]) == (50, "reward")


def test_mean_of_no_episodes_is_no_fault():
    assert codes(findings_for(lambda s: 0.5 if s % 7 else "NaN", lambda s: False)) == []


def test_only_the_whole_reward_is_nan_when_trl_logs_none():
    logged = logged_scalars({"reward": None, "rewards/other_task/mean": None})
    assert math.isnan(logged["reward"])
    assert logged["rewards/other_task/mean"] is None
