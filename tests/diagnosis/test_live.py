"""Findings of real runs, while they go on."""

import math
import random
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.guards import recipes
from pymonitor import MonitoredOptimizer, track
from pymonitor.diagnosis import live
from tests.support import Run, codes, only, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")


def rows(count=400):
    inputs = torch.randn(count, 16)
    return inputs, inputs[:, :1].clone()


def train(loader, epochs=1, each_step=lambda model: None, loss_of=None, **arguments):
    model = nn.Linear(16, 1)
    optimizer = MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model, **arguments)
    for _ in range(epochs):
        for batch in track(loader, optimizer, progress=False):
            optimizer.zero_grad()
            loss = (loss_of or (lambda m, x, y: (m(x) - y).square().mean()))(model, *batch)
            loss.backward()
            each_step(model)
            optimizer.step(loss=loss)
    return optimizer


def shuffled(dataset, **options):
    return DataLoader(dataset, batch_size=10, shuffle=True, **options)


def test_micro_batches_left_over_from_the_last_epoch():
    model = nn.Linear(16, 1)
    optimizer = MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model)
    for _ in range(6):
        for index, (x, y) in enumerate(
            track(shuffled(TensorDataset(*rows(390))), optimizer, progress=False)
        ):
            (loss := (model(x) - y).square().mean() / 8).backward()
            optimizer.observe(loss)
            if index % 8 == 7:
                optimizer.step()
                optimizer.zero_grad()
    evidence = only(optimizer.findings(), "epoch_boundary").evidence
    assert evidence["micro_batches"] == {"at_edge": 15, "usual": 8}


@pytest.mark.parametrize(
    ("each_step", "code"),
    [
        (lambda model: model.bias.register_hook(lambda gradient: gradient), "hook_leak"),
        (lambda model: model.register_forward_hook(lambda *_: None), "hook_leak"),
        (lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.5), "already_clipped"),
    ],
)
def test_mistakes_in_the_loop(each_step, code):
    assert code in codes(
        train(shuffled(TensorDataset(*rows())), 2, each_step).findings(), "warning"
    )


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection_left_on():
    with torch.autograd.detect_anomaly():
        assert codes(train([rows()]).findings()) == ["anomaly_mode"]


def test_slow_loader():
    def slowly():
        for _ in range(15):
            time.sleep(0.02)
            yield rows()

    assert "data_stall" in codes(train(slowly()).findings())


def test_retained_graphs():
    run, kept = Run(model=nn.Linear(16, 1)), []
    for _ in range(6):
        # Large enough to come straight from the system, and not from memory freed earlier.
        kept.append(run.model(torch.ones(600_000, 16)))
        run.settle(32).optimizer.flush()
    assert only(run.optimizer.findings(), "memory_growth").evidence["bytes"] > 100e6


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


def wobble(run, steps):
    for _ in range(steps):
        run.step(random.uniform(0.9, 1.1), random.uniform(0.95, 1.05))


@pytest.mark.logs_findings
def test_finding_is_logged_once_unasked_and_outlives_the_window(caplog, monkeypatch):
    monkeypatch.setattr(live, "WINDOW", 400)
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
