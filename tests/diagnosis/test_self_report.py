"""What the guard says about its own effect on a run."""

import math
import random

import pytest
import torch

from pymonitor import MonitoredOptimizer, Policy, diagnose, track
from tests.support import Run, codes, only


def findings_of(steps, **arguments):
    """`steps` are pairs of a norm and a loss."""
    run, noise = Run(**arguments), random.Random(0)
    for norm, loss in steps:
        run.step(norm * noise.uniform(0.9, 1.1), loss and loss * noise.uniform(0.9, 1.1))
    run.optimizer.close()
    return run.optimizer.findings()


def every(period, event, steps=300):
    return [event if step % period == period - 1 else (1, 1) for step in range(steps)]


def test_fixed_ceiling_that_binds_over_one_stretch(tmp_path):
    steps = [(1, 1)] * 200 + [(6, 1)] * 50 + [(1, 1)] * 200
    finding = only(findings_of(steps, policy=Policy(max_norm=2), log_dir=tmp_path), "throttled")
    assert (finding.severity, finding.step, finding.evidence["count"]) == ("warning", 200, 50)
    assert finding.evidence["share"] == pytest.approx(200 / 350, rel=0.02)
    assert f"{finding.evidence['share']:.0%} of the gradient" in finding.message
    assert "max_norm" in finding.message
    assert only(diagnose(tmp_path), "throttled") == finding


def test_clipped_warm_up_does_not_hide_a_longer_stretch():
    steps = [(5, 1)] * 30 + [(0.5, 1)] * 170 + [(8, 1)] * 150
    finding = only(findings_of(steps, policy=Policy(max_norm=1)), "throttled")
    assert (finding.step, finding.evidence["count"]) == (200, 150)
    assert "in 1 more stretch." in finding.message


def test_run_that_is_shorter_than_a_stretch():
    findings = findings_of([(8, 1)] * 12, policy=Policy(max_norm=1))
    assert only(findings, "throttled").evidence["share"] == pytest.approx(7 / 8, rel=0.02)


def test_rare_large_gradients_that_are_most_of_the_signal():
    findings = findings_of(every(60, (500, 1), 400), policy=Policy(max_norm="auto"))
    assert only(findings, "throttled").evidence["reason"] == "grad_spike"


def test_many_skips():
    finding = only(findings_of(every(4, (math.nan, 1), 100)), "throttled")
    assert "skipped 25 of 100 steps" in finding.message
    assert finding.evidence["kind"] == "skipped"


@pytest.mark.parametrize(
    ("steps", "max_norm"),
    [
        (every(50, (math.nan, 1), 600), None),
        (every(100, (1e6, 1e6)), None),
        ([(1, 1)] * 100 + [(1e9, 1)] + [(1, 1)] * 100, 0.95),
    ],
    ids=["few skips", "few spikes", "one spike among mild clips"],
)
def test_little_is_not_called_much(steps, max_norm):
    assert "throttled" not in codes(findings_of(steps, policy=Policy(max_norm=max_norm)))


def test_log_of_an_unguarded_run_is_never_called_throttled(tmp_path):
    rows = (f"{step},1.0,{1 if step % 4 else 'nan'}\n" for step in range(100))
    (path := tmp_path / "log.csv").write_text("step,loss,grad_norm\n" + "".join(rows))
    assert "throttled" not in codes(diagnose(path))


@pytest.mark.parametrize("loss", [10, None])
def test_large_steps_that_were_let_through_are_told_with_the_setting_that_holds_them(loss):
    steps = [(norm, loss and own) for norm, own in every(30, (20, loss))]
    (finding,) = (f for f in findings_of(steps) if "let_through" in f.evidence)
    assert finding.evidence["let_through"] == 10
    assert "let 10 large steps through, from step 29" in finding.message
    assert 'max_norm="auto"' in finding.message
    assert "let_through" not in str(findings_of(steps, policy=Policy(max_norm="auto")))


def recurring_in(findings):
    return [finding for finding in findings if finding.evidence.get("origin") == "recurring"]


@pytest.mark.logs_findings
def test_huge_batch_is_warned_of_at_its_second_coming_with_the_sample(tmp_path, caplog):
    torch.manual_seed(0)
    inputs, model = torch.randn(800, 4), torch.nn.Linear(4, 1)
    targets = inputs.sum(1, keepdim=True)
    targets[645] = 999
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), 16)
    inner = torch.optim.Adam(model.parameters(), 0.05)
    with MonitoredOptimizer(inner, model, log_dir=tmp_path) as optimizer:
        for _ in range(2):
            assert not recurring_in(optimizer.findings())
            for x, y in track(loader, optimizer, progress=False):
                optimizer.zero_grad()
                (loss := (model(x) - y).square().mean()).backward()
                optimizer.step(loss=loss)
        (finding,) = recurring_in(optimizer.findings())
    assert (finding.severity, finding.evidence["steps"]) == ("warning", [40, 90])
    for words in (
        "indices 645",
        'corrupt, Policy(max_norm="auto")',
        'sound, Policy(on_spike="log")',
    ):
        assert words in finding.message
    assert finding.message in caplog.text
    assert recurring_in(diagnose(tmp_path)) == [finding]


@pytest.mark.parametrize(
    "steps",
    [
        every(40, (20, 10)),
        [(1, 1)] * 50 + [(300, 1e4)] * 10 + [(1, 1)] * 50,
        every(200, (300, 1e4)),
    ],
    ids=["hard batches", "one burst", "one spike"],
)
def test_nothing_else_is_called_a_huge_batch_that_keeps_coming(steps):
    assert not recurring_in(findings_of(steps))
