"""The live monitor and the report give the same findings, and a longer log loses none."""

import copy
import math
import random
import tracemalloc

import numpy as np
import pytest
import torch

from pymonitor import Finding, MonitoredOptimizer, diagnose, track
from pymonitor.diagnosis import history
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.engine import Engine, findings_of
from tests.support import codes, only


class TroubledRun:
    """A run under `track` with spikes, NaNs, corrupt batches and shifts of its level, by chance."""

    def __init__(self, folder, chance):
        self.folder, self.chance, self.level = folder, chance, 2.0
        self.mute = chance.choice([(), (), ["loss_spike"], ["dead_run", "bad_samples"]])
        self.open()

    def open(self):
        self.model = torch.nn.Linear(1, 1)
        inner = torch.optim.Adam(self.model.parameters())
        self.optimizer = MonitoredOptimizer(inner, self.model, log_dir=self.folder, mute=self.mute)

    def train(self, steps):
        chance = self.chance
        self.level *= chance.choice([0.5, 0.8, 1, 1, 3, 20])
        bad_share = chance.choice([0, 0, 0.02, 0.3])
        batches = [
            torch.full((2, 1), math.nan if chance.random() < bad_share else 1.0)
            for _ in range(steps)
        ]
        for batch in track(batches, self.optimizer, progress=False):
            factor = chance.choices([1, 8, 1e3, math.nan], [200, 2, 1, 1])[0] * float(batch[0])
            for parameter in self.model.parameters():
                parameter.grad = torch.full_like(parameter, factor * chance.uniform(0.9, 1.1))
            self.optimizer.step(loss=self.level * factor * chance.uniform(0.95, 1.05))
            if chance.random() < 0.02:
                self.optimizer.flush()  # which cuts the records into batches


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 24))]
)
def test_live_findings_are_the_reports_at_any_length_and_across_resumes(
    seed, tmp_path, monkeypatch
):
    monkeypatch.setattr(history, "WINDOW", 192)
    chance = random.Random(seed)
    run, checkpoints, seen = TroubledRun(tmp_path, chance), [], set()
    for _ in range(8):
        run.train(chance.choice([1, 30, 70, 250]))
        checkpoints.append(copy.deepcopy(run.optimizer.state_dict()))
        if chance.random() < 0.5:
            live = run.optimizer.findings()
            run.optimizer.flush()
            assert diagnose(tmp_path) == live
            seen.update(codes(live))
        if (resume := chance.random()) < 0.25:
            run.optimizer.close()
            run.open()
        if resume < 0.4:
            run.optimizer.load_state_dict(chance.choice(checkpoints[-3:]))
    run.train(5)
    run.optimizer.close()
    assert diagnose(tmp_path) == run.optimizer.findings()
    assert "nonfinite" in {*seen, *codes(run.optimizer.findings())}


def curve_of(loss, first_step=0, **columns):
    """With the noise of batches, which is the same for each step however many there are."""
    noisy = loss * np.random.default_rng(0).lognormal(0, 0.05, len(loss))
    norms = np.random.default_rng(1).lognormal(0, 0.1, len(loss))
    steps, ones = first_step + np.arange(float(len(loss))), np.ones(len(loss))
    columns = {"step": steps, "time": steps, "loss": noisy, "grad_norm": norms, **columns}
    columns |= {"has_loss": ones, "has_grad_norm": ones, "action": 2.0 * np.isnan(loss)}
    return Curve(columns, is_guarded=True)


def fitted(rows):
    return 0.5 + 2 * np.exp(-np.arange(rows) / 30)


def ramp(rows, start, stop):
    return np.clip((np.arange(rows) - start) / (stop - start), 0, 1)


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(history, "WINDOW", 2048)


@pytest.mark.usefixtures("small_window")
@pytest.mark.parametrize("seed", range(3))
def test_findings_do_not_depend_on_the_parts_or_on_when_they_were_asked_for(seed):
    chance = np.random.default_rng(seed)
    loss = fitted(7000) + ramp(7000, 3000, 4000) + 5 * (chance.random(7000) < 0.002)
    loss[chance.random(7000) < 0.001] = math.nan
    # A column that begins late must not reach back through the part that brings it.
    curve = curve_of(loss, tokens=np.where(np.arange(7000) > 2050, 5, math.nan))
    engine = Engine()
    for rows in np.split(np.arange(7000), np.sort(chance.integers(7000, size=30))):
        engine.add(curve.take(rows))
        if chance.random() < 0.2:
            engine.findings()
    assert engine.findings() == findings_of(curve)
    assert {"divergence", "loss_spike", "nonfinite"} <= set(codes(engine.findings()))


def test_one_slow_rise_is_one_warning_however_long_the_log():
    steps = np.arange(60_000)
    curve = curve_of(0.5 + 2 * np.exp(-steps / 300) + 1.5 * ramp(60_000, 5000, 40_000))
    engine, seen = Engine(), set()
    for start in range(0, 60_000, 20_000):
        engine.add(curve.take(slice(start, start + 20_000)))
        (rise,) = engine.findings()
        seen.add((rise.code, rise.severity, rise.step))
    ((code, severity, step),) = seen
    assert (code, severity) == ("divergence", "warning")
    assert 5000 <= step < 7000
    assert rise.evidence["final"] == pytest.approx(2, rel=0.02)


ROWS = 14_000
STEPS = np.arange(ROWS)
TROUBLES = {
    "spike": ({"loss": fitted(ROWS) + 5 * (STEPS == 1900)}, "loss_spike"),
    "NaN": ({"loss": np.where(STEPS == 700, math.nan, fitted(ROWS))}, "nonfinite"),
    "step up": ({"loss": fitted(ROWS) + 1.2 * (STEPS >= 700)}, "divergence"),
    "explosion": ({"loss": fitted(ROWS) * np.exp(10 * ramp(ROWS, 700, 750))}, "divergence"),
    "death": ({"loss": np.where(STEPS >= 700, math.nan, fitted(ROWS))}, "dead_run"),
    "skips": ({"loss": np.where((STEPS % 4 == 3) & (STEPS < 900), math.nan, 1)}, "throttled"),
    "leak": ({"loss": fitted(ROWS), "memory": 1e9 + 1e9 * ramp(ROWS, 0, 2100)}, "memory_growth"),
    "hooks": ({"loss": fitted(ROWS), "hooks": STEPS % 2500 * 1.0}, "hook_leak"),
    "anomaly": ({"loss": fitted(ROWS), "anomaly": 1.0 * (STEPS == 700)}, "anomaly_mode"),
}


@pytest.mark.usefixtures("small_window")
@pytest.mark.parametrize(("columns", "code"), TROUBLES.values(), ids=TROUBLES)
def test_longer_log_keeps_a_finding_with_its_step_and_severity(columns, code):
    curve = curve_of(**columns)
    short, long = (only(findings_of(each), code) for each in (curve.take(slice(2000)), curve))
    assert (long.step, long.severity) == (short.step, short.severity)
    if code in ("loss_spike", "nonfinite", "throttled"):
        assert long == short


@pytest.mark.usefixtures("small_window")
def test_counts_are_of_the_whole_run():
    loss = np.where(STEPS % 7 == 6, math.nan, fitted(ROWS) + 5 * (STEPS % 700 == 351))
    loss[9000:] = math.nan
    findings = findings_of(curve_of(loss))
    skipped = int(np.isnan(loss).sum())
    assert only(findings, "nonfinite").evidence["count"] == skipped
    assert only(findings, "throttled").evidence["count"] == skipped
    assert only(findings, "dead_run").evidence["rows"] == ROWS - 9000
    spikes = [f.evidence.get("count", 1) for f in findings if f.code == "loss_spike"]
    assert sum(spikes) == 13
    assert max(spikes) > 5  # their beat is slower than any window could show


@pytest.mark.usefixtures("small_window")
def test_rise_that_comes_back_after_many_windows_was_a_spike():
    loss = fitted(ROWS) + 3 * ((STEPS >= 701) & (STEPS < 9003)) + 4 * (STEPS == 3001)
    curve = curve_of(loss)
    assert only(findings_of(curve.take(slice(9000))), "divergence").step == 701
    findings = findings_of(curve)
    assert "divergence" not in codes(findings)
    evidence = findings[0].evidence
    assert (findings[0].step, evidence["recovery_steps"], evidence["peak_step"]) == (
        701,
        8302,
        3001,
    )


@pytest.mark.usefixtures("small_window")
def test_epochs_that_are_longer_than_the_window_are_compared():
    loss = fitted(ROWS) * np.where(STEPS % 2500 == 0, 1.9, 1)
    finding = only(findings_of(curve_of(loss, epoch=STEPS // 2500 * 1.0)), "epoch_boundary")
    assert finding.evidence["steps"] == [2500, 5000, 7500, 10_000, 12_500]


@pytest.mark.usefixtures("small_window")
@pytest.mark.parametrize("restart", [0, 500, 4500])
def test_abandoned_attempt_is_only_a_warning_and_leaves_nothing_else_behind(restart):
    engine = Engine()
    engine.add(curve_of(np.where(np.arange(5000) >= 4800, math.nan, fitted(5000))))
    engine.add(curve_of(fitted(6000)[restart:], first_step=restart))
    told = {(f.code, f.severity, f.step, f.evidence["restarted_from"]) for f in engine.findings()}
    assert told == {(code, "warning", 4800, restart) for code in ("dead_run", "nonfinite")}


@pytest.mark.usefixtures("small_window")
def test_late_facts_count_only_for_a_step_that_is_still_open():
    engine = Engine()
    engine.add(curve_of(np.where(np.isin(STEPS, [1500, 2500]), math.nan, 1)[:3000]))
    assert not engine.amend(1500, 1500, {"input": "x"})
    assert not engine.amend(2500, 7, {"input": "x"})  # another attempt's
    assert engine.amend(2500, 2500, {"input": "x"})
    assert [(f.step, f.evidence["origin"]) for f in engine.findings()] == [
        (1500, "loss"),
        (2500, "input"),
    ]


def test_spike_points_to_the_samples_that_the_batches_showed():
    engine = Engine()
    engine.add(curve_of(fitted(500) + 5 * (STEPS[:500] == 300)))
    samples = Finding("bad_samples", "warning", 7, "", {"positions": [[7, 0], [300, 2]]})
    assert "see the bad_samples finding" in only(engine.findings([samples]), "loss_spike").message
    assert "bad_samples" not in str(engine.findings([samples], muted=["bad_samples"]))


def test_memory_stays_flat(monkeypatch):
    monkeypatch.setattr(history, "WINDOW", 1024)
    engine, held = Engine(), []
    tracemalloc.start()
    try:
        for start in range(0, 16_000, 1000):
            part = curve_of(np.ones(1000), first_step=start, epoch=np.full(1000, start / 1000))
            part.details = {step: {"layer": str(step)} for step in range(start, start + 1000, 10)}
            engine.add(part)
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert max(held[8:]) < 1.2 * max(held[:8])


@pytest.mark.usefixtures("small_window")
def test_rise_that_gets_worse_is_still_one_finding_and_a_later_fault_is_another():
    risen = fitted(ROWS) + ramp(ROWS, 500, 1500)
    (first,) = findings_of(curve_of(risen))
    assert first.severity == "warning"
    (worse,) = findings_of(curve_of(risen * np.exp(9 * ramp(ROWS, 4000, ROWS))))
    assert (worse.severity, worse.step) == ("error", first.step)
    both = findings_of(curve_of(risen * np.exp(12 * ramp(ROWS, 12_001, 12_010))))
    assert [(f.severity, f.step) for f in both] == [("warning", first.step), ("error", 12_002)]


@pytest.mark.usefixtures("small_window")
def test_edges_of_short_epochs_are_each_counted_once():
    loss = fitted(ROWS) * np.where(STEPS % 50 == 0, 1.9, 1)
    finding = only(findings_of(curve_of(loss, epoch=STEPS // 50 * 1.0)), "epoch_boundary")
    assert f"({ROWS // 50 - 1} epochs seen)" in finding.message


@pytest.mark.usefixtures("small_window")
def test_long_spikes_that_recur_each_keep_their_own_step():
    loss = fitted(ROWS) + 2 * (STEPS % 3400 >= 701) * (STEPS < 13_600)
    steps = [f.step for f in findings_of(curve_of(loss))]
    assert steps == [701, 4101, 7501, 10_901]
