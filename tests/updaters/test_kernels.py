"""Fused kernels that are called directly give exactly what the optimizer's own step gives."""

import copy
import functools
import gc
import math
import weakref
from unittest import mock

import pytest
import torch
from torch import nn, optim

from pymonitor import MonitoredOptimizer, Policy, torch_internals
from pymonitor.updaters import kernels
from tests.support import assert_bit_identical

OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "Adam": functools.partial(optim.Adam, weight_decay=0.1, amsgrad=True, maximize=True),
    "decoupled Adam": functools.partial(optim.Adam, weight_decay=0.1, decoupled_weight_decay=True),
    "SGD": optim.SGD,
    "Nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened SGD": functools.partial(optim.SGD, momentum=0.9, dampening=0.5),
    "Adagrad": functools.partial(optim.Adagrad, lr_decay=0.1, weight_decay=0.1),
}


class Twins:
    """A bare and a guarded optimizer, which are given the same gradients and the same changes."""

    def __init__(self, make=optim.AdamW, device="cpu"):
        dtypes = torch.float32, torch.float64, torch.float32, torch.float32, torch.float32
        params = [nn.Parameter(torch.randn(3, 9, dtype=dtype).to(device)) for dtype in dtypes]
        self.bare, self.inner = (
            make([{"params": own[:3]}, {"params": own[3:], "lr": 0.02}], fused=True)
            for own in (params, copy.deepcopy(params))
        )
        self.guarded = MonitoredOptimizer(self.inner, policy=Policy(on_spike="log"))

    def step(self, absent=()):
        """Returns whether the kernels were called directly."""
        for index, pair in enumerate(zip(*map(params_of, (self.bare, self.inner)), strict=True)):
            gradient = torch.randn_like(pair[0])
            for param in pair:
                param.grad = None if index in absent else gradient.clone()
        self.bare.step()
        with mock.patch.object(kernels, "launch", wraps=kernels.launch) as launch:
            self.guarded.step()
        assert_bit_identical(*map(tensors_of, (self.inner, self.bare)))
        return launch.called

    def change(self, change):
        for optimizer in (self.bare, self.inner):
            torch.manual_seed(1)
            change(optimizer)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def tensors_of(optimizer):
    return params_of(optimizer), optimizer.state_dict()["state"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_are_bit_identical(name, device):
    twins = Twins(OPTIMIZERS[name], device)
    twins.step()
    assert [twins.step(absent) for absent in ((), (1,), (3, 4), range(5), ())] == [True] * 5


def replace_a_moment(optimizer):
    state = optimizer.state[params_of(optimizer)[0]]
    state["exp_avg"] = torch.randn_like(state["exp_avg"])


def swap_two_states(optimizer):
    first, *_, last = params_of(optimizer)
    optimizer.state[first], optimizer.state[last] = optimizer.state[last], optimizer.state[first]


def move_a_parameter(optimizer):
    first, second = (group["params"] for group in optimizer.param_groups)
    second.insert(0, first.pop())


def replace_the_weights(optimizer):
    for param in params_of(optimizer):
        param.data = torch.randn_like(param)


CHANGES = {
    "a moment": replace_a_moment,
    "two states": swap_two_states,
    "the groups": move_a_parameter,
    "the weights": replace_the_weights,
    "all state": lambda o: o.state.clear(),
    "a load": lambda o: o.load_state_dict(copy.deepcopy(o.state_dict())),
    "a new group": lambda o: o.add_param_group({"params": nn.Parameter(torch.randn(5))}),
    "the settings": lambda o: o.param_groups[0].update(lr=1, betas=(0.5, 0.6), eps=0.1),
    "the decay": lambda o: o.param_groups[1].update(weight_decay=0.5, maximize=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_between_steps_is_followed(change):
    twins = Twins()
    twins.step()
    assert twins.step()
    twins.change(CHANGES[change])
    twins.step()
    assert twins.step()


def patch_the_instance(optimizer):
    step = optimizer.step
    optimizer.step = lambda: (step(), params_of(optimizer)[0].data.mul_(2))


@pytest.mark.parametrize(
    "change",
    [
        patch_the_instance,
        lambda o: o.register_step_pre_hook(lambda o, *_: o.param_groups[0].update(lr=0.5)),
        lambda o: o.param_groups[0].update(fused=False),
        lambda o: o.param_groups[0].update(fused=None),
        lambda o: o.param_groups[0].update(lr=torch.tensor(0.1)),
        lambda o: o.param_groups[0].update(betas=(torch.tensor(0.5), torch.tensor(0.9))),
    ],
)
def test_what_is_not_recognised_is_left_to_the_optimizer(change):
    twins = Twins()
    twins.step()
    twins.change(change)
    assert not twins.step()


def test_subclass_patched_class_and_newer_torch_are_left_to_the_optimizer(monkeypatch):
    subclass, twins = Twins(type("Mine", (optim.AdamW,), {})), Twins()
    assert [subclass.step(), subclass.step(), twins.step(), twins.step()] == [False] * 3 + [True]
    with monkeypatch.context() as patch:
        patch.setattr(torch_internals, "_IS_KNOWN_RELEASE", False)
        assert not twins.step()
    step = optim.AdamW.step
    monkeypatch.setattr(optim.AdamW, "step", functools.wraps(step)(lambda self: step(self)))
    assert not twins.step()


def test_skip_and_clip_reach_the_kernel():
    twins = Twins()
    twins.step()
    guarded = MonitoredOptimizer(twins.inner, policy=Policy(max_norm=1))
    params_of(twins.inner)[0].grad[0, 0], good = math.nan, params_of(twins.bare)[0].grad
    guarded.step()
    assert_bit_identical(*map(tensors_of, (twins.inner, twins.bare)))
    params_of(twins.inner)[0].grad.copy_(good)
    guarded.step()
    nn.utils.clip_grad_norm_(params_of(twins.bare), 1)
    twins.bare.step()
    torch.testing.assert_close(*map(tensors_of, (twins.inner, twins.bare)), rtol=1e-5, atol=1e-7)


def test_profiler_and_scheduler_see_a_step():
    twins = Twins(optim.SGD)
    scheduler = optim.lr_scheduler.StepLR(twins.inner, 1)
    with torch.profiler.profile(acc_events=True) as profile:
        assert twins.step()
    names = [event.name for event in profile.events()]
    assert names.count("Optimizer.step#SGD.step") == 2  # one of them the bare optimizer's
    scheduler.step()  # it would warn of being called first
    assert torch.is_grad_enabled()


def test_gradients_and_offloaded_state_are_not_kept_alive():
    twins = Twins()
    twins.step()
    assert twins.step()
    param = params_of(twins.inner)[0]
    references = [weakref.ref(param.grad), weakref.ref(twins.inner.state[param]["exp_avg"])]
    twins.guarded.zero_grad()
    replace_a_moment(twins.inner)
    gc.collect()  # the mock's record of the call
    assert [reference() for reference in references] == [None, None]
