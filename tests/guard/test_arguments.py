"""Optimizers whose `step` is unlike torch's own."""

import weakref

import pytest
import torch
from torch import nn, optim

from pymonitor import MonitoredOptimizer, Policy
from tests.support import Run, set_gradients


def run_with(step, **members):
    run = Run(type("Custom", (optim.SGD,), {"step": step, **members}))
    set_gradients(run.model, 1)
    return run


def test_further_arguments_and_the_result_pass_through():
    optimizer = run_with(lambda self, closure=None, bs=1: {"bs": bs}).optimizer
    assert [optimizer.step(), optimizer.step(bs=8), optimizer.step(None, 9)] == [
        {"bs": 1},
        {"bs": 8},
        {"bs": 9},
    ]
    assert optimizer.step(bs=8, loss=float("nan")) is None
    assert run_with(lambda self, epoch, scale=1: epoch * scale).optimizer.step(3, 2) == 6


def test_unknown_argument_is_refused_before_the_step_counts():
    run = Run()
    with pytest.raises(TypeError, match=r"AdamW\.step\(\).*'los'"):
        run.optimizer.step(los=1.0)
    assert run.optimizer.summary()["steps"] == 0


def test_optimizer_that_takes_the_loss_gets_it_and_it_is_not_kept():
    seen = []
    optimizer = run_with(lambda self, closure=None, loss=None: seen.append(id(loss))).optimizer
    loss = torch.tensor(2.0)
    optimizer.step(loss=loss)
    optimizer.step(lambda loss=loss: loss)  # it has the closure, and may refuse both
    assert (seen, optimizer.last_step().loss) == ([id(loss), id(None)], 2)
    reference = weakref.ref(loss)
    del loss
    assert reference() is None


def test_optimizer_that_asks_its_closure_for_the_loss_runs_it_once():
    seen, calls = [], []
    optimizer = run_with(lambda self, closure=None: seen.append(closure())).optimizer
    assert optimizer.step(lambda: calls.append(1) or 2.0) == 2.0
    assert (seen, calls) == ([2.0], [1])


def test_two_passes_are_refused_by_name():
    with pytest.raises(TypeError, match=r"Custom cannot be guarded.*first_step and second_step"):
        run_with(optim.SGD.step, first_step=print, second_step=print)

    @torch.no_grad()
    def perturb_then_evaluate(self, closure=None):
        self.param_groups[0]["params"][0].add_(1)
        closure()

    for step in (
        perturb_then_evaluate,
        lambda self, closure=None: (closure(), closure()),
        lambda self, closure=None: (self.zero_grad(set_to_none=False), closure()),
    ):
        with pytest.raises(TypeError, match=r"Custom cannot be guarded.*closure again"):
            run_with(step).optimizer.step(lambda: 1.0)


def test_inner_optimizers_own_attribute_can_be_set_and_deleted():
    run = run_with(lambda self, closure=None: self.paused, paused=False)
    run.optimizer.paused, run.optimizer.mine = True, 1
    assert (run.optimizer.step(), hasattr(run.inner, "mine")) == (True, False)
    del run.optimizer.paused
    assert run.optimizer.step() is False


@pytest.mark.parametrize("unscales_first", [False, True])
def test_complex_parameters_work_with_a_grad_scaler(unscales_first):
    param, scaler = nn.Parameter(torch.tensor([1 + 2j])), torch.amp.GradScaler("cpu")
    optimizer = MonitoredOptimizer(optim.SGD([param], 0.25), policy=Policy(on_spike="log"))
    for gain in (1, 1e38):
        optimizer.zero_grad()
        scaler.scale(gain * (param * param.conj()).real.sum()).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert (param.item(), optimizer.last_step().reason) == (0.5 + 1j, "overflow")
    assert scaler.get_scale() == 2**15
