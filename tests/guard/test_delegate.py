"""The wrapper as an Optimizer. These also fail if torch changes what torch_internals.py uses."""

import math

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support import Run, assert_bit_identical, make_model, set_gradients

SCHEDULERS = {
    "StepLR": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    "SequentialLR": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)],
        [2],
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("target", ["optimizer", "inner"])
def test_schedule_advances_without_a_warning_when_the_first_step_is_skipped(schedule, target):
    run, bare = Run(), torch.optim.AdamW(make_model().parameters())
    schedulers = schedule(getattr(run, target)), schedule(bare)
    for norm in (math.nan, 1, 1, 1):
        run.step(norm)
        bare.step()
        for scheduler in schedulers:
            scheduler.step()
        assert run.inner.param_groups[0]["lr"] == bare.param_groups[0]["lr"]


def test_learning_rate_set_after_a_load_reaches_the_inner_optimizer():
    run = Run().settle(2)
    run.optimizer.load_state_dict(state_dict=run.optimizer.state_dict())
    run.optimizer.param_groups[0]["lr"] = 0.0
    weights = run.snapshot()[0]
    run.step()
    assert_bit_identical(run.snapshot()[0], weights)


def test_attributes_are_the_inner_optimizers():
    run = Run()
    assert isinstance(run.optimizer, torch.optim.Optimizer)
    for name in ("param_groups", "state", "defaults"):
        assert getattr(run.optimizer, name) is getattr(run.inner, name)
        setattr(run.optimizer, name, replacement := getattr(run.inner, name).copy())
        assert getattr(run.inner, name) is replacement
    run.inner.train = lambda: "forwarded"
    assert run.optimizer.train() == "forwarded"
    assert repr(run.optimizer).startswith("MonitoredOptimizer(AdamW")


def test_zero_grad_passes_its_argument():
    run = Run().settle(1)
    run.optimizer.zero_grad(set_to_none=False)
    assert run.model[0].bias.grad.tolist() == [0] * 7
    run.optimizer.zero_grad()
    assert run.model[0].bias.grad is None


@pytest.mark.parametrize("when", ["pre", "post"])
def test_step_hook_fires_once_for_each_update_and_can_be_removed(when):
    run, seen = Run(), []
    handle = getattr(run.optimizer, f"register_step_{when}_hook")(lambda o, *_: seen.append(o))
    run.step()
    run.step(math.nan)
    handle.remove()
    run.step()
    assert seen == [run.optimizer]


def test_global_step_hook_fires_once():
    run, seen = Run(), []
    with register_optimizer_step_post_hook(lambda *arguments: seen.append(arguments)):
        run.step()
    assert len(seen) == 1


def test_state_dict_hooks_fire():
    optimizer, seen = Run().optimizer, []
    names = [
        f"{action}_{when}"
        for action in ("state_dict", "load_state_dict")
        for when in ("pre", "post")
    ]
    for name in names:
        getattr(optimizer, f"register_{name}_hook")(lambda o, *_, n=name: seen.append((n, o)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [(name, optimizer) for name in names]


def test_step_inside_a_compiled_function():
    run = Run()
    step = torch.compile(lambda loss: run.optimizer.step(loss=loss * 2), backend="eager")
    for norm in (1, math.nan, 1):
        set_gradients(run.model, norm)
        step(torch.tensor(1.5))
    summary = run.optimizer.summary()
    assert (summary["applied"], summary["skipped"], summary["loss_mean"]) == (2, 1, 3)
