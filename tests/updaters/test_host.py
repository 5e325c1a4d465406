import copy
import functools
import math

import pytest
import torch
from torch import nn, optim

from pymonitor import MonitoredOptimizer, Policy
from tests.support import Run, assert_bit_identical, make_model, set_gradients, snapshot

OPTIMIZERS = {
    **{
        name: getattr(optim, name)
        for name in (
            *("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam"),
            *("RAdam", "RMSprop", "Rprop"),
        )
    },
    "SGD": functools.partial(optim.SGD, momentum=0.9),
    "fused SGD": functools.partial(optim.SGD, momentum=0.9, fused=True),
    "fused AdamW": functools.partial(optim.AdamW, fused=True),
    "Muon": lambda params: optim.Muon([param for param in params if param.dim() == 2]),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


@every_optimizer
def test_run_with_skips_equals_the_bare_run_without_those_steps(make):
    run = Run(make, policy=Policy(on_spike="log"))
    model = make_model()
    bare = make(model.parameters())
    for step, norm in enumerate([math.nan, 1, 2, math.inf, 1, 1e4, 1]):
        run.step(norm)
        if math.isfinite(norm):
            set_gradients(model, norm, step)
            bare.step()
    assert_bit_identical(run.snapshot(), snapshot(model, bare))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_bad_element_is_named_and_changes_nothing(dtype, bad):
    run = Run(OPTIMIZERS["SGD"], make_model(dtype)).settle(3)
    before = run.snapshot()
    record = run.step(poison=bad)
    assert (record.action, record.reason) == ("skip", "nonfinite_grad")
    assert record.nonfinite == {"2.weight": 1}
    assert_bit_identical(run.snapshot(), before)


def test_nonfinite_loss_skips_although_the_gradients_are_finite():
    run = Run().settle(3)
    before = run.snapshot()
    record = run.step(loss=math.nan)
    assert (record.action, record.reason, record.nonfinite) == ("skip", "nonfinite_loss", {})
    assert math.isnan(record.loss)
    assert_bit_identical(run.snapshot(), before)


@pytest.mark.parametrize("name", ["SGD", "fused SGD", "AdamW", "fused AdamW", "RMSprop"])
def test_max_norm_means_what_clip_grad_norm_does(name):
    run = Run(OPTIMIZERS[name], policy=Policy(max_norm=0.5, on_spike="log"))
    model = make_model()
    bare = OPTIMIZERS[name](model.parameters())
    for step, norm in enumerate([0.4, 0.7, 3, 0.1]):
        record = run.step(norm)
        set_gradients(model, norm, step)
        assert record.grad_norm == pytest.approx(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        assert (record.action, record.reason) == (
            ("clip", "max_norm") if norm > 0.5 else ("apply", None)
        )
        bare.step()
        torch.testing.assert_close(run.model[0].weight.grad, model[0].weight.grad)
    torch.testing.assert_close(run.snapshot(), snapshot(model, bare))


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.float16, 6e4), (torch.bfloat16, 1e30), (torch.float32, 1e30)]
)
def test_huge_finite_gradient_is_clipped_and_not_erased(dtype, value):
    param = nn.Parameter(torch.zeros(10_000, dtype=dtype))
    param.grad = torch.full_like(param, value)
    MonitoredOptimizer(optim.SGD([param], lr=1), policy=Policy(max_norm=0.1)).step()
    assert param.double().norm().item() == pytest.approx(0.1, rel=0.01)


def test_sparse_complex_and_expanded_gradients_are_clipped_together():
    embedding = nn.Embedding(5, 1, sparse=True)
    params = [embedding.weight, nn.Parameter(torch.zeros(1) * 1j), nn.Parameter(torch.zeros(4))]
    before = copy.deepcopy(params)
    embedding(torch.tensor([1, 1])).sum().backward()
    params[1].grad = torch.tensor([1 + 2j])
    params[2].grad = torch.tensor([2.0]).expand(4)
    policy = Policy(max_norm=1, on_spike="log")
    optimizer = MonitoredOptimizer(optim.SGD(params, lr=1), policy=policy)
    optimizer.step()
    assert optimizer.last_step().grad_norm == pytest.approx(5)
    moves = [(new - old).norm().item() for new, old in zip(params, before, strict=True)]
    assert moves == pytest.approx([2 / 5, math.sqrt(5) / 5, 4 / 5], rel=1e-5)


def test_zero_absent_and_empty_gradients_are_applied():
    params = [nn.Parameter(torch.ones(size)) for size in (3, 0)]
    optimizer = MonitoredOptimizer(optim.SGD(params, lr=0.5, weight_decay=1))
    optimizer.step()
    assert (optimizer.last_step().action, optimizer.last_step().grad_norms) == ("apply", {})
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    assert (optimizer.last_step().action, optimizer.last_step().grad_norm) == ("apply", 0)
    assert params[0].tolist() == [0.5] * 3
