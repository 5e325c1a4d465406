"""Optimizers that call what they are given at other times than torch's own do."""

import functools
import math

import pytest
import torch
from torch import nn

from pymonitor import MonitoredOptimizer
from tests.run.programs import is_finite, loss_on, make_loader, make_network, watch, watch_unchanged

either_mode = pytest.mark.parametrize("guards", [False, True])


class Probing(torch.optim.Optimizer):
    """It takes no gradient, but compares the loss on either side of the weights."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        weight = self.param_groups[0]["params"][0]
        direction = torch.randn_like(weight)
        weight += direction / 100
        ahead = closure()
        weight -= direction / 50
        weight += direction * (0.01 - (ahead - closure()) / 10)


class TakingTheModel(torch.optim.SGD):
    def step(self, model):
        assert type(model) is nn.Linear
        super().step()


@either_mode
@pytest.mark.parametrize("kind", [Probing, TakingTheModel])
def test_callable_argument_is_called_only_when_the_optimizer_calls_it(tmp_path, kind, guards):
    def program():
        model = nn.Linear(4, 1)
        optimizer = kind(model.parameters())
        for batch in make_loader():
            if kind is Probing:
                optimizer.step(functools.partial(loss_on, model, batch))
            else:
                optimizer.zero_grad(), loss_on(model, batch).backward(), optimizer.step(model)
        return model

    assert len(watch_unchanged(program, tmp_path, guards=guards).steps()) == 10


def test_wrapper_passes_on_a_callable_that_the_optimizer_needs():
    model = nn.Linear(4, 1)
    before = model.bias.item()
    model(torch.ones(4)).backward()
    MonitoredOptimizer(TakingTheModel(model.parameters()), model).step(model)
    assert model.bias.item() < before


def test_guard_stops_another_librarys_optimizer_at_its_closure(tmp_path):
    class Foreign(torch.optim.SGD):
        def step(self, closure=None):
            loss = closure()
            super().step()
            return loss

    def program():
        model, returned = make_network(), []
        optimizer = Foreign(model.parameters(), 0.01)
        for step, batch in enumerate(make_loader(math.nan)):

            def closure(batch=batch, factor=1e7 if step == 8 else 1):
                optimizer.zero_grad()
                (loss := loss_on(model, batch) * factor).backward()
                return loss

            returned.append(optimizer.step(closure).item())
        return model, returned

    run = watch(program, tmp_path, guards=True)
    model, returned = run.result
    assert run.column("action") == ["apply"] * 5 + ["skip", "apply", "apply", "clip", "apply"]
    assert math.isnan(returned[5])
    assert is_finite(model)
    assert returned[9] < 100


class Late(torch.optim.SGD):
    every = 1

    def step(self, closure=None):
        super().step()
        self.count = getattr(self, "count", 0) + 1
        return closure() if self.every and self.count % self.every == 0 else None


@pytest.mark.parametrize("every", [0, 1, 5])
@pytest.mark.parametrize("bad_step", [0, 5])
def test_optimizer_that_updates_first_is_guarded_from_its_second_step(tmp_path, every, bad_step):
    def program():
        model = nn.Linear(4, 1)
        optimizer = Late(model.parameters())
        optimizer.every = every
        for step, batch in enumerate(make_loader()):
            optimizer.zero_grad()
            (loss := loss_on(model, batch) * (math.nan if step == bad_step else 1)).backward()
            optimizer.step(loss.detach)
        return model

    run = watch(program, tmp_path, guards=True)
    assert len(run.steps()) == 10
    assert run.column("action")[bad_step] == ("skip" if bad_step else "apply")
    assert is_finite(run.result) == bool(bad_step)
    assert "cannot guard a step in which Late moves the weights" in run.said
