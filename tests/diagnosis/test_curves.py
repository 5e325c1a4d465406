"""The detectors that read a curve, on curves made to order."""

import json
import math
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pymonitor.checks.curve import analyse
from pymonitor.diagnosis.curve import Curve
from tests.support import codes, only

STEPS = np.arange(1000)


def noise(deviation, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, len(STEPS))


def healthy():
    return 2 + 6 * np.exp(-STEPS / 100) + noise(0.03)


def findings_for(loss, is_guarded=False, **columns):
    columns = {"step": np.arange(len(loss)), "loss": loss, **columns}
    for name in {"loss", "grad_norm"} & set(columns):
        columns[f"has_{name}"] = np.ones(len(loss))
    floats = {name: np.asarray(values, dtype=float) for name, values in columns.items()}
    return analyse(Curve(floats, is_guarded=is_guarded))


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


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_each_spike_is_its_own_finding_at_its_onset(scale):
    loss = healthy()
    loss[400:410] += np.linspace(5, 1, 10)
    loss[430] += 4
    findings = findings_for(scale * loss, step=10 * STEPS + 5)
    assert [(f.code, f.severity, f.step) for f in findings] == [
        ("loss_spike", "warning", 4005),
        ("loss_spike", "warning", 4305),
    ]
    assert [f.evidence["recovery_steps"] for f in findings] == [100, 10]


def test_spike_at_the_very_end_is_not_yet_a_divergence():
    loss = healthy()
    loss[-2:] = 7
    assert only(findings_for(loss), "loss_spike").evidence["recovery_steps"] is None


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


def test_blow_up_in_the_first_ten_steps():
    findings = findings_for([2.3, 2.2, 40, 1e4, 1e12, math.inf, math.nan, math.nan])
    assert [(f.code, f.step) for f in findings] == [
        ("divergence", 2),
        ("dead_run", 5),
        ("nonfinite", 5),
    ]
    assert {f.severity for f in findings} == {"error"}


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


def test_zero_loss_while_gradients_flow_and_a_lone_infinite_norm_are_no_errors():
    loss, norms = healthy(), np.exp(noise(0.5))
    loss[500:], norms[100] = 0, math.inf
    assert [(f.code, f.severity) for f in findings_for(loss, grad_norm=norms)] == [
        ("nonfinite", "info")
    ]


@pytest.mark.parametrize(
    ("offset", "column", "value", "position", "difference"),
    [(0, "batches", 15, "first", "micro_batches"), (49, "samples", 16, "last", "batch_size")],
)
def test_epoch_boundary_says_what_differs(offset, column, value, position, difference):
    columns = {"batches": np.full(1000, 8), "samples": np.full(1000, 256)}
    loss, at_edge = healthy(), (offset == STEPS % 50) & (STEPS > 0) & (STEPS < 999)
    loss[at_edge] *= 1.9
    columns[column][at_edge] = value
    if column == "batches":
        columns["samples"] = 32 * columns["batches"]
    (finding,) = findings_for(loss, epoch=STEPS // 50, **columns)
    assert (finding.code, finding.evidence["position"]) == ("epoch_boundary", position)
    assert {"micro_batches", "batch_size", "length"} & set(finding.evidence) == {difference}


def test_spikes_that_follow_the_length_are_harmless_but_do_not_hide_a_real_one():
    tokens = np.exp(5 + noise(0.8, seed=1)).round()
    loss = healthy() * tokens
    assert [(f.code, f.severity) for f in findings_for(loss, tokens=tokens)] == [
        ("loss_tracks_length", "info")
    ]
    loss[700] *= 10
    assert only(findings_for(loss, tokens=tokens), "loss_spike").step == 700
    assert findings_for(healthy(), tokens=tokens) == []


def test_norms_pinned_at_a_ceiling():
    norms = np.exp(noise(0.5))
    assert findings_for(healthy(), True, grad_norm=norms) == []
    pinned = np.minimum(norms, 1.25) * (1 + noise(1e-7))
    assert (
        only(findings_for(healthy(), True, grad_norm=pinned), "already_clipped").evidence["ceiling"]
        == 1.25
    )


def test_slowdown_is_told_from_a_busy_spell():
    steady = 0.01 * np.exp(np.abs(noise(0.2)))
    busy = steady * np.where((STEPS > 400) & (STEPS < 700), 4, 1)
    assert findings_for(healthy(), seconds=busy) == []
    finding = only(findings_for(healthy(), seconds=steady * (1 + STEPS / 100)), "slowdown")
    assert finding.severity == "warning"


@pytest.mark.parametrize(("wait", "expected"), [(0.001, []), (0.03, ["info"]), (0.06, ["warning"])])
def test_data_stall(wait, expected):
    columns = {"seconds": np.full(1000, 0.1), "wait": np.full(1000, wait), "epoch": STEPS * 0}
    assert [f.severity for f in findings_for(healthy(), **columns)] == expected


def test_memory_growth_is_told_from_warm_up():
    assert findings_for(healthy(), memory=1e9 + 1e6 * np.minimum(STEPS, 300)) == []
    finding = only(findings_for(healthy(), memory=1e9 + 1e6 * STEPS), "memory_growth")
    assert finding.evidence["bytes_per_step"] == pytest.approx(1e6)


@given(st.lists(st.tuples(st.floats(), st.floats(), st.integers(1, 40)), max_size=30))
def test_any_curve_gives_findings_that_are_strict_json(runs):
    rows = np.array([(loss, norm) for loss, norm, count in runs for _ in range(count)]).reshape(
        -1, 2
    )
    findings = findings_for(rows[:, 0], grad_norm=rows[:, 1], epoch=np.arange(len(rows)) // 7)
    json.dumps(list(map(asdict, findings)), allow_nan=False)
    assert all(0 <= finding.step < len(rows) for finding in findings)
