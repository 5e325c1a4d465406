"""Healthy curves get no error, their lost look-alikes do, and a cause is named only on evidence."""

import math

import numpy as np
import pytest

from pymonitor.checks.curve import analyse
from pymonitor.diagnosis.curve import Curve
from tests.diagnosis.test_curves import STEPS, findings_for, healthy, noise
from tests.support import codes, only

each_seed = pytest.mark.parametrize("seed", range(3))


def jitter(seed):
    return np.exp(noise(0.1, seed))


def fitted(floor=0.01):
    return floor + 2 * np.exp(-STEPS / 20)


def ramp(start, stop):
    return np.clip((STEPS - start) / (stop - start), 0, 1)


def with_norms(loss, seed=0, **columns):
    """The norm of a squared error follows its root."""
    norms = np.sqrt(np.abs(loss)) * jitter(seed + 100)
    return findings_for(loss * jitter(seed), grad_norm=norms, **columns)


def guarded(loss, action="apply", details=None, **columns):
    rows = [
        {"step": step, "loss": loss[step], "action": action}
        | {name: values[step] for name, values in columns.items()}
        for step in range(len(loss))
    ]
    curve = Curve.of_steps(rows)
    curve.details.update(details or {})
    return analyse(curve)


QUIET = {
    "discriminator": 1.39 - 0.9 * ramp(0, 40) + 0.9 * ramp(80, 250),
    "generator": 0.7 + 2 * ramp(20, 600),
    "critic": -3 * ramp(0, 50) + 2.8 * ramp(100, 700),
    "policy with longer episodes": 2 + 12 * ramp(0, 900),
    "fading entropy bonus": -0.05 + 0.049 * ramp(100, 300),
    "negated reward with a setback": -20 - 180 * ramp(0, 500) + 50 * ramp(800, 900),
    "curriculum": fitted() + 0.2 * (STEPS >= 300) + 0.7 * (STEPS >= 650),
    "new classes": fitted() + (STEPS >= 800) * (0.3 + 4 * np.exp(-np.abs(STEPS - 800) / 50)),
}
UNSURE = {
    "one harder stage": fitted() + 3 * (STEPS >= 500),
    "gradual curriculum": fitted() + 2 * ramp(400, 1000),
    "tenfold stages": fitted() * 100.0 ** (STEPS // 250),
}
LOST = {
    "explosion": fitted() * np.exp(12 * ramp(600, 1000)),
    "runaway": fitted(0.2) * np.exp(4 * ramp(600, 1000)),
    "explosion from the start": 2 * np.exp(STEPS / 50),
    "overshoot to chance": np.where(STEPS < 500, fitted(), 2.3 + 1e4 * (1 - ramp(500, 520))),
}


@each_seed
@pytest.mark.parametrize("loss", QUIET.values(), ids=QUIET)
def test_rise_with_a_healthy_shape_gets_no_warning(loss, seed):
    assert codes(with_norms(loss, seed), at_least="warning") == []


@each_seed
@pytest.mark.parametrize("loss", UNSURE.values(), ids=UNSURE)
def test_rise_that_may_be_meant_is_a_warning_that_blames_no_rate(loss, seed):
    finding = only(with_norms(loss, seed), "divergence")
    assert finding.severity == "warning"
    assert "rate" not in finding.message


@pytest.mark.parametrize("loss", [*QUIET.values(), *UNSURE.values()], ids=[*QUIET, *UNSURE])
def test_healthy_rise_gets_no_error_while_it_goes_on(loss):
    values, norms = loss * jitter(0), np.sqrt(np.abs(loss)) * jitter(1)
    for end in range(30, 1000, 90):
        assert codes(findings_for(values[:end], grad_norm=norms[:end]), at_least="error") == []


@pytest.mark.parametrize("loss", LOST.values(), ids=LOST)
def test_lost_run_is_an_error_with_or_without_norms(loss):
    assert codes(with_norms(loss), at_least="error")
    assert codes(findings_for(loss * jitter(0)), at_least="error")


@each_seed
def test_policy_whose_rare_long_episodes_go_on_has_not_overshot(seed):
    loss = np.where(STEPS < 600, fitted(0.1), 2.5)
    loss[620::45] = 50
    assert codes(with_norms(loss, seed), at_least="error") == []


def test_loss_that_blew_up_at_once_and_never_got_back_to_its_start_is_a_warning():
    loss = np.array([6, 60, 70, 110, *np.linspace(110, 160, 10), *np.geomspace(160, 9, 46)])
    assert only(findings_for(loss, grad_norm=np.full(60, 30)), "divergence").severity == "warning"


def test_rise_is_an_error_if_the_norm_outruns_the_loss():
    loss, norms = healthy() + 3 * ramp(600, 700), jitter(1)
    assert only(findings_for(loss, grad_norm=norms), "divergence").severity == "warning"
    norms[620:] *= 100
    assert only(findings_for(loss, grad_norm=norms), "divergence").severity == "error"


@pytest.mark.parametrize(("first_step", "onset"), [(0, 600), (50_000, 60)])
def test_run_that_had_long_been_steady_has_something_to_lose(first_step, onset):
    steady, steps = 2 + noise(0.03), first_step + STEPS
    swell = steady + 5 * (ramp(onset, onset + 10) - ramp(onset + 10, onset + 40))
    assert only(findings_for(swell, step=steps), "loss_spike").severity == "warning"
    climb = steady + 5 * ramp(onset, 1000)
    assert codes(findings_for(climb, step=steps), at_least="error") == ["divergence"]
    assert codes(findings_for(climb, step=steps, grad_norm=jitter(0)), at_least="warning")


def test_spike_is_told_though_another_follows_at_once():
    loss = healthy()
    loss[500:503] += 4
    loss[504:540] += 6
    assert [(f.severity, f.step) for f in findings_for(loss)] == [
        ("warning", 500),
        ("warning", 504),
    ]


@pytest.mark.parametrize("kept", [0.3, 0.7])
def test_rise_in_a_warm_up_and_then_a_fall_is_no_error(kept):
    loss = 0.1 + ramp(100, 300) * (1 - (1 - kept) * ramp(300, 1000))
    assert codes(findings_for(loss[::10]), at_least="error") == []


@each_seed
@pytest.mark.parametrize(("size", "expected"), [(200, []), (1e6, ["loss_spike"])])
def test_rare_large_targets_lift_the_typical_loss_and_are_no_divergence(seed, size, expected):
    is_rare = np.random.default_rng(seed).random(len(STEPS)) < 0.04
    is_rare[[15, 30]] = True
    findings = with_norms(0.02 + ramp(30, 150) + size * is_rare, seed)
    assert codes(findings, at_least="warning") == expected
    assert "cause is in the data" not in str(findings)


def test_warm_restarts_are_put_down_to_the_rate():
    rates = 0.05 * (1 + np.cos(np.pi * (STEPS % 320) / 320))
    loss = fitted(0.1) + 5 * np.roll(rates, 2)
    findings = findings_for(loss + noise(0.003), lr=rates)
    assert {f.severity for f in findings} == {"info"}
    assert [f.evidence["lr_step"] for f in findings] == [320, 640, 960]
    assert all("restart" in f.message for f in findings)
    assert codes(findings_for(loss + noise(0.003)), at_least="error") == []


@pytest.mark.parametrize(("end", "code"), [(510, "loss_spike"), (1000, "divergence")])
def test_rise_after_a_jump_in_the_rate_names_it(end, code):
    loss = healthy()
    loss[501:end] += 6
    rates = [[0.01, None, 1.0 if 500 <= step < end else 0.001] for step in STEPS]
    finding = only(guarded(loss, lr=rates), code)
    assert "jumped from 0.01 to 1 at step 500" in finding.message
    assert finding.severity == ("error" if code == "divergence" else "warning")


@pytest.mark.parametrize(
    "rates",
    [np.where(STEPS < 500, 0.01, 1), np.where(STEPS < 300, 0.01, 1), STEPS / 1e4, 1 / (1 + STEPS)],
    ids=["too late", "long before", "warm-up", "decay"],
)
def test_rate_is_not_blamed_for_a_spike_that_it_cannot_explain(rates):
    loss = healthy()
    loss[500] += 6
    assert "lr_step" not in only(findings_for(loss, lr=rates), "loss_spike").evidence


def test_regular_spikes_are_one_finding_that_follows_the_rate():
    loss = healthy() + 5 * (STEPS % 100 == 52)
    assert "look for what has the same period" in only(findings_for(loss), "loss_spike").message
    rates = np.where(STEPS % 100 == 50, 1, 0.01)
    assert "rise in the learning rate" in only(findings_for(loss, lr=rates), "loss_spike").message


def test_batch_that_was_found_clean_is_not_suspected():
    loss = healthy()
    loss[500] += 6
    assert "batch" in only(guarded(loss, "clip"), "loss_spike").message
    findings = guarded(loss, "clip", {500: {"inputs_are_clean": True}})
    assert "batch" not in only(findings, "loss_spike").message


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


@pytest.mark.parametrize("norms", [np.ones(1000), np.full(1000, math.sqrt(2)), STEPS % 2])
def test_norm_that_is_steady_by_nature_is_not_said_to_be_clipped(norms):
    findings = findings_for(healthy(), True, grad_norm=norms * (1 + noise(1e-7)))
    assert codes(findings, at_least="warning") == []


def test_machine_that_gets_busy_raises_no_warning():
    seconds, waits = np.where(STEPS < 600, 0.1, 0.4), np.full(1000, 1e-4)
    assert [f.severity for f in findings_for(healthy(), seconds=seconds)] == ["info"]
    waits[500] = 3
    findings = findings_for(healthy(), seconds=waits + 1e-3, wait=waits, epoch=0 * STEPS)
    assert codes(findings, at_least="warning") == []


@pytest.mark.parametrize("pace", [4, 6, 8])
def test_explosion_that_levels_off_far_above_the_start_is_lost(pace):
    steps = np.arange(80)
    loss = np.where(
        steps < 45, 0.4 + 2 * np.exp(-steps / 12), 10 + 25 * np.exp((45 - steps) / pace)
    )
    curve = Curve({"step": steps.astype(float), "loss": loss, "has_loss": np.ones(80)})
    assert only(analyse(curve), "divergence").severity == "error"
