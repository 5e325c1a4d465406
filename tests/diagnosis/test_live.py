"""Findings of real runs, while they go on."""

import math
import random

import pytest

from pymonitor.diagnosis import history
from tests.support import Run, only, wait_until


def wobble(run, steps):
    for _ in range(steps):
        run.step(random.uniform(0.9, 1.1), random.uniform(0.95, 1.05))


@pytest.mark.logs_findings
def test_finding_is_logged_once_unasked_and_outlives_the_window(caplog, monkeypatch):
    monkeypatch.setattr(history, "WINDOW", 400)
    random.seed(0)
    run = Run()
    wobble(run, 50)
    run.step(loss=9.0)
    for _ in range(10):
        wobble(run, 100)
        run.optimizer.flush()
    wait_until(lambda: "loss_spike at step 50" in caplog.text)
    assert [f.step for f in run.optimizer.findings() if f.code == "loss_spike"] == [50]
    run.optimizer.close()
    assert caplog.text.count("found loss_spike") == 1


def test_findings_continue_across_a_resume(tmp_path):
    random.seed(0)
    first = Run(log_dir=tmp_path)
    wobble(first, 30)
    first.step(math.nan)
    first.optimizer.close()
    second = Run(log_dir=tmp_path)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    wobble(second, 30)
    assert only(second.optimizer.findings(), "nonfinite").step == 30
