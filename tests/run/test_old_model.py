"""An optimizer that a notebook has left on a model which it no longer runs."""

import copy

import pytest
import torch
from torch import nn

import pymonitor
from pymonitor import MonitoredOptimizer
from pymonitor.checks.loop import not_in_optimizer
from tests.run.cells import Cells, faults
from tests.run.programs import make_loader, make_network


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    "how", ["untrained", "trained", "kept", "wider", "compiled", "cleared by the model"]
)
def test_optimizer_left_on_the_old_model_is_named(tmp_path, how, is_wrapped):
    cells = Cells()
    if how == "compiled":  # so that no hook can tell whether it runs
        cells.model = torch.compile(cells.model, backend="eager")
    if is_wrapped:
        cells.optimizer = MonitoredOptimizer(cells.optimizer, cells.model)
    cells.train(epochs=how not in ("untrained", "compiled"))
    kept = cells.model if how == "kept" else None
    wider = nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 1))
    cells.model = wider if how == "wider" else copy.deepcopy(kept or make_network())
    with pymonitor.watch(log_dir=tmp_path) as run:
        cells.train(epochs=5, clear=cells.model if how == "cleared by the model" else None)
    found = faults(run)
    assert "left on an old model" in found["not_in_optimizer"].message
    assert found["not_in_optimizer"].evidence["parameters"][:2] == ["0.weight", "0.bias"]
    assert not {"no_gradient", "bad_resume"} & found.keys()
    assert "backward()" not in " ".join(finding.message for finding in found.values())


def test_optimizer_that_waits_for_its_turn_is_not_on_an_old_model(tmp_path):
    waiting, cells, frozen = Cells(), Cells(), nn.Linear(1, 1)
    cells.optimizer.register_step_post_hook(lambda *_: None)
    with pymonitor.watch(log_dir=tmp_path) as run:
        for batch in [*make_loader()] * 3:
            cells.optimizer.zero_grad()
            frozen(cells.model(batch[0])).square().mean().backward()
            cells.optimizer.step()
            waiting.optimizer.step()
    assert "not_in_optimizer" not in faults(run)


@pytest.mark.parametrize("is_critic_training", [False, True])
def test_output_that_is_detached_before_another_network_is_no_old_model(
    tmp_path, is_critic_training
):
    cells, critic = Cells(), nn.Linear(1, 1).train(is_critic_training)
    with pymonitor.watch(log_dir=tmp_path) as run:
        for batch in [*make_loader()] * 3:
            critic(cells.model(batch[0]).detach()).square().mean().backward()
            cells.optimizer.step()
    assert "no_gradient" in faults(run)
    assert "not_in_optimizer" not in faults(run)


def test_heap_is_not_searched_for_a_model_when_none_runs(monkeypatch):
    searches, cells = [], Cells()
    cells.train()
    monkeypatch.setattr(not_in_optimizer, "instances_of", lambda kinds: searches.append(1) or [])
    with MonitoredOptimizer(cells.optimizer, cells.model) as wrapper:
        for _ in range(40):
            wrapper.step(loss=1.0)
    assert not searches
