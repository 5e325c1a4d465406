"""Healthy rises get no error, their lost look-alikes do, and a cause is named only on evidence."""

import numpy as np
import pytest
from torch import nn, optim

from pymonitor import Policy
from pymonitor.diagnosis import alarms
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.engine import findings_of
from tests.checks.curve.curves import (
    STEPS,
    each_seed,
    findings_for,
    fitted,
    guarded,
    healthy,
    jitter,
    noise,
    ramp,
    with_norms,
)
from tests.checks.curve.networks import network, train
from tests.support import codes, only


def test_divergence_points_to_the_earlier_warning_in_the_norm():
    loss, norms = healthy(), np.exp(noise(0.1))
    loss[700:] += 5
    norms[620:] *= 30
    (finding,) = findings_for(loss, grad_norm=norms)
    assert (finding.code, finding.severity, finding.step) == ("divergence", "error", 700)
    assert finding.evidence["warning_step"] == 620


def test_slow_rise_is_a_divergence():
    (finding,) = findings_for(healthy() + np.clip(STEPS - 500, 0, None) / 100)
    assert (finding.code, finding.severity) == ("divergence", "error")
    assert 500 <= finding.step <= 540


def test_change_of_data_that_is_being_learned_is_no_error():
    loss = healthy()
    loss[600:] += 1.5 + 6 * np.exp(-STEPS[:400] / 50)
    assert only(findings_for(loss), "divergence").severity == "warning"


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


@pytest.mark.parametrize("kept", [0.3, 0.7])
def test_rise_in_a_warm_up_and_then_a_fall_is_no_error(kept):
    loss = 0.1 + ramp(100, 300) * (1 - (1 - kept) * ramp(300, 1000))
    assert codes(findings_for(loss[::10]), at_least="error") == []


@pytest.mark.parametrize(("end", "code"), [(510, "loss_spike"), (1000, "divergence")])
def test_rise_after_a_jump_in_the_rate_names_it(end, code):
    loss = healthy()
    loss[501:end] += 6
    rates = [[0.01, None, 1.0 if 500 <= step < end else 0.001] for step in STEPS]
    finding = only(guarded(loss, lr=rates), code)
    assert "jumped from 0.01 to 1 at step 500" in finding.message
    assert finding.severity == ("error" if code == "divergence" else "warning")


@pytest.mark.parametrize("pace", [4, 6, 8])
def test_explosion_that_levels_off_far_above_the_start_is_lost(pace):
    steps = np.arange(80)
    loss = np.where(
        steps < 45, 0.4 + 2 * np.exp(-steps / 12), 10 + 25 * np.exp((45 - steps) / pace)
    )
    curve = Curve({"step": steps.astype(float), "loss": loss, "has_loss": np.ones(80)})
    assert only(findings_of(curve), "divergence").severity == "error"


@pytest.mark.parametrize(("is_decaying", "severity"), [(True, "info"), (False, "warning")])
def test_rise_at_a_restart_is_a_note_while_the_rate_decays_again(is_decaying, severity):
    again = 0.1 * (1 - ramp(800, 3000)) if is_decaying else 0.1
    rates = np.where(STEPS < 800, 0.1 * (1.01 - ramp(0, 800)), again)
    finding = only(
        findings_for(fitted(0.1) * jitter(0) + 0.5 * (STEPS > 800), lr=rates), "divergence"
    )
    assert (finding.severity, finding.evidence["lr_step"]) == (severity, 800)


def test_loss_that_only_ever_rose_is_a_warning_unless_a_steady_norm_speaks_for_it():
    loss = (1 + 4 * ramp(0, 1000)) * jitter(0)
    assert only(findings_for(loss), "divergence").severity == "warning"
    assert only(findings_for(loss, grad_norm=jitter(1)), "divergence").severity == "info"


@pytest.mark.parametrize("rows", [1000, 4000])
def test_fall_that_lasted_is_not_forgotten_in_a_longer_log(rows):
    steps = np.arange(rows)
    loss = 0.5 + 2 * np.exp(-steps / 20) + 1.5 * np.clip((steps - 300) / 600, 0, 1)
    noisy = loss * np.random.default_rng(0).lognormal(0, 0.05, rows)
    assert only(findings_for(noisy, grad_norm=loss), "divergence").severity == "warning"


def test_last_few_rows_of_a_very_short_log_are_no_divergence():
    assert "divergence" not in codes(findings_for(np.array([2.5, 2.6, 2.4] * 2 + [9.3, 9.1] * 2)))


@pytest.mark.parametrize("rows", [400, 1000, 8000, 40_000])
def test_early_rise_after_a_deep_fall_is_one_finding_however_long_the_log(rows):
    steps = np.arange(rows)
    level = 0.5 + 2 * np.exp(-steps / 15) + 1.4 * np.clip((steps - 100) / 250, 0, 1)
    loss = level * np.exp(np.random.default_rng(0).normal(0, 0.05, rows))
    assert only(findings_for(loss), "divergence").severity != "info"


@pytest.mark.parametrize("with_norm", [True, False])
def test_shallow_early_rise_is_the_same_finding_however_long_the_log(with_norm):
    loss = (1.5 + np.exp(-STEPS / 15) + 0.9 * ramp(100, 150)) * np.exp(noise(0.02))
    seen = set()
    for rows in (250, 450, 1000):
        columns = {"grad_norm": jitter(1)[:rows]} if with_norm else {}
        seen.add(only(findings_for(loss[:rows], **columns), "divergence").severity)
    assert len(seen) == 1


@pytest.mark.parametrize("fact", ["takes_turn", "may_rise"])
def test_loss_with_an_opponent_gets_a_note_unless_it_explodes(fact):
    columns, loss = {fact: np.ones(len(STEPS))}, fitted(0.2) + 4 * (STEPS >= 500)
    assert "rewind_step" in only(with_norms(loss), "divergence").evidence
    note = only(with_norms(loss, **columns), "divergence")
    assert note.severity == "info"
    assert "rewind" not in note.message
    assert "Go back" not in note.message
    assert codes(with_norms(LOST["explosion"], **columns), at_least="error") == ["divergence"]


def alarms_in(loss, **columns):
    steps = np.arange(float(len(loss)))
    return alarms.replay(Curve({"step": steps, "loss": loss, **columns}))


@pytest.mark.parametrize("seed", range(40))
def test_findings_and_the_rewinds_rule_agree(seed):
    chance = np.random.default_rng(seed)
    start, pace, length = chance.integers([20, 1, 3], [600, 200, 600])
    swell = ramp(start, start + pace) - ramp(start + pace + length, start + 2 * pace + length)
    loss = (fitted(0.3) + 10 ** chance.uniform(-0.5, 3) * swell) * np.exp(noise(seed / 80, seed))
    steps, findings = [alarm.step for alarm in alarms_in(loss)], findings_for(loss)
    spans = [(f.step, f.step + (f.evidence.get("recovery_steps") or 1000) + 8) for f in findings]
    assert all(any(first <= step <= last for first, last in spans) for step in steps)
    for finding in findings:
        assert "rewind" not in finding.message or finding.evidence["rewind_step"] in steps


def test_fall_back_that_no_single_loss_shows_is_found_by_the_rewinds_rule():
    loss = (2.3 - 0.6 * ramp(0, 40) + 0.6 * ramp(50, 120)) * np.exp(noise(0.07))
    rates = 0.01 * (0.01 + ramp(0, 400))
    finding = only(findings_for(loss, lr=rates), "divergence")
    assert finding.severity == "error"
    assert finding.evidence["rewind_step"] == alarms_in(loss, lr=rates)[0].step
    assert "learning rate" in finding.message


def test_rise_that_the_rewind_would_ignore_does_not_name_it():
    finding = only(findings_for(healthy() + 1.2 * ramp(600, 900)), "divergence")
    assert finding.severity == "warning"
    assert "rewind" not in finding.message


def test_rise_with_a_climbing_rate_offers_no_other_cause():
    loss, rates = healthy() + 1.2 * ramp(600, 900), 1e-3 * 1.005**STEPS
    message = only(findings_for(loss, lr=rates), "divergence").message
    assert "Lower the learning rate" in message
    assert "change of" not in message


@each_seed
def test_new_task_is_a_note_and_a_shard_that_leaves_damage_is_not(seed):
    since = (STEPS - 500).clip(0)
    task = fitted(0.05) + (STEPS >= 500) * (2 + 60 * np.exp(-since / 40))
    assert only(with_norms(task, seed), "divergence").severity == "info"
    shard = fitted(0.05) + (STEPS >= 500) * (2 + 60 * (since < 20))
    assert only(with_norms(shard, seed), "divergence").severity != "info"


@pytest.mark.parametrize(("optimizer", "is_blamed"), [(optim.Adam, True), (optim.SGD, False)])
def test_rate_is_blamed_at_the_first_step_if_it_alone_sets_the_update(optimizer, is_blamed):
    model = network(2, nn.Tanh)
    findings = train(model, optimizer(model.parameters(), 200), 30, policy=Policy(on_spike="log"))
    first = next(f for f in findings if f.code in ("divergence", "loss_spike"))
    assert ("The learning rate, 200, is far too high" in first.message) == is_blamed


@pytest.mark.parametrize(("guess_after", "is_a_note"), [(3000, True), (2, False), (110, False)])
def test_rise_that_a_blind_guess_shares_is_a_change_of_targets(guess_after, is_a_note):
    loss = np.where(STEPS < 600, fitted(0.1), 100) * jitter(0)
    guesses = np.where(STEPS % 20, np.nan, np.where(STEPS < 600, 2, guess_after))
    findings = findings_for(loss, guess_loss=guesses, model_loss=loss)
    assert (only(findings, "divergence").severity == "info") == is_a_note


@pytest.mark.parametrize(("update", "severity"), [(1.5, "warning"), (0.02, "info")])
def test_pretrained_model_that_its_adapters_first_updates_have_damaged(update, severity):
    """LoRA's B starts at zero, so A has no gradient at first, and B's ratio means nothing."""
    loss = np.append(0.5, 1.8 + 3 * np.exp(-STEPS[:119] / 4)) * jitter(0)[:120] ** 0.3
    rows = [
        {"step": step, "loss": value, "grad_norm": 1 + step % 7 / 7, "lr": [0.2], "action": "apply"}
        for step, value in enumerate(loss)
    ]
    rows[0] |= {"scale_invariant": True, "weight_norms": {"A": 1.6, "B": 0.0}}
    rows[0]["update_ratios"] = {"A": 0.0, "B": None}
    rows[1]["update_ratios"] = {"A": update, "B": 0.7}
    finding = only(findings_of(Curve.of_steps(rows)), "divergence")
    assert finding.severity == severity
    assert ("far too high" in finding.message) == (severity == "warning")
