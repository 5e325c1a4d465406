import math

import pytest
import torch
from torch import nn, optim

from pymonitor import MonitoredOptimizer, Policy
from tests.support import Run, make_model, set_gradients


def names_after_a_step(optimizer, model):
    set_gradients(model, 1)
    optimizer.step()
    return list(optimizer.last_step().grad_norms)


def test_names_come_from_the_model_then_the_optimizer_then_the_position():
    model = nn.Linear(2, 2)
    for optimizer, names in [
        (MonitoredOptimizer(optim.SGD(model.parameters()), model), ["weight", "bias"]),
        (MonitoredOptimizer(optim.SGD(model.named_parameters("x"))), ["x.weight", "x.bias"]),
        (MonitoredOptimizer(optim.SGD(model.parameters())), ["group0.param0", "group0.param1"]),
    ]:
        assert names_after_a_step(optimizer, model) == names


def test_compiled_model_has_clean_names():
    model = torch.compile(nn.Sequential(torch.compile(nn.Linear(2, 2))))
    optimizer = MonitoredOptimizer(optim.SGD(model.parameters()), model)
    assert names_after_a_step(optimizer, model) == ["0.weight", "0.bias"]


def test_equal_names_stay_apart():
    pair = nn.ModuleList([nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)])
    optimizer = MonitoredOptimizer(optim.SGD([{"params": m.named_parameters()} for m in pair]))
    assert names_after_a_step(optimizer, pair) == ["weight", "weight (group1.param0)"]


def test_added_group_is_guarded_and_earlier_records_keep_their_names():
    model, records = make_model(), []
    optimizer = MonitoredOptimizer(optim.SGD(model[2].parameters()), model, sinks=[records.append])
    set_gradients(model, 1)
    optimizer.step()
    optimizer.add_param_group({"params": model[0].parameters()})
    model[0].bias.grad[0] = math.nan
    optimizer.step()
    optimizer.close()
    assert list(records[0].grad_norms) == ["2.weight", "2.bias"]
    assert records[1].nonfinite == {"0.bias": 1}


def test_frozen_parameter_joins_when_unfrozen():
    model = make_model()
    model[0].requires_grad_(False)
    run = Run(model=model)
    assert list(run.step().grad_norms) == ["2.weight", "2.bias"]
    model.requires_grad_(True)
    before = model[0].weight.clone()
    assert len(run.step().grad_norms) == 4
    assert not model[0].weight.equal(before)


def test_swapped_parameter_is_followed():
    run = Run().settle(1)
    run.optimizer.param_groups[0]["params"][2] = run.model[2].weight = nn.Parameter(
        torch.ones(3, 7)
    )
    assert run.step(poison=math.nan).nonfinite == {"2.weight": 1}


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameter_listed_twice_is_counted_and_clipped_once():
    param = nn.Parameter(torch.zeros(4))
    param.grad = torch.ones(4)
    optimizer = MonitoredOptimizer(optim.SGD([param, param]), policy=Policy(max_norm=1))
    optimizer.step()
    assert optimizer.last_step().grad_norm == 2
    assert param.grad.norm().item() == pytest.approx(1)
