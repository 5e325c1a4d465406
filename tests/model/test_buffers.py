import copy
import math
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pymonitor import MonitoredOptimizer
from pymonitor.model import buffers
from pymonitor.model.copies import Copies
from tests.support import assert_bit_identical, make_batch, train_step

# A buffer before a skipped step, after its forward pass, and after the skip.
REPAIRS = [
    ([1, 2, 3, 4], [nan, inf, -inf, 5], [1, 2, 3, 5]),
    ([1, 2], [1e30, 2], [1, 2]),
    ([inf, -inf], [nan, inf], [inf, -inf]),
    ([0, 0], [-inf, inf], [0, 0]),
    ([0, -inf, 0], [-inf, 0, 0], [-inf, 0, 0]),
    ([nan, 1], [nan, 2], [nan, 2]),
]


class Average(nn.Module):
    """Keeps an average of its inputs, written in one of the ways that libraries use."""

    def __init__(self, way, rows=2):
        super().__init__()
        self.way, self.rows = way, rows
        self.register_buffer("mean", None if way == "late" else torch.ones(4, rows).t())

    def forward(self, x):
        if self.training:
            earlier = torch.ones(self.rows, 4) if self.mean is None else self.mean
            mean = 0.9 * earlier + 0.1 * x.detach().mean(0)
            if self.way == "in place":
                self.mean.copy_(mean)
            elif self.way == "data":
                self.mean.data.copy_(mean)
            else:
                self.mean = mean
        return x - self.mean[-1]


def guarded(layer, gives_model=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 1))
    inner = torch.optim.AdamW(model.parameters())
    return model, MonitoredOptimizer(inner, model if gives_model else None)


def assert_undone(model, optimizer, pixel=nan):
    before = copy.deepcopy(model.state_dict())
    train_step(model, optimizer, make_batch(9, pixel))
    assert optimizer.last_step().action == "skip"
    assert_bit_identical(model.state_dict(), before)


@pytest.mark.parametrize(("before", "after", "expected"), REPAIRS)
def test_only_what_the_batch_poisoned_goes_back(before, after, expected):
    layer = nn.Identity()
    layer.register_buffer("values", torch.tensor(before, dtype=torch.float32))
    model, optimizer = guarded(layer)
    layer.values.copy_(torch.tensor(after))
    train_step(model, optimizer, make_batch(9, nan))
    expected = torch.tensor(expected, dtype=torch.float32)
    torch.testing.assert_close(layer.values, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("way", ["in place", "data", "assigned"])
@pytest.mark.parametrize("rows", [2, 20_000])
@pytest.mark.parametrize(("steps", "pixel"), [(0, nan), (3, nan), (3, inf), (3, 1e30)])
def test_average_goes_back_to_the_last_accepted_step(way, rows, steps, pixel):
    model, optimizer = guarded(Average(way, rows))
    for seed in range(steps):
        train_step(model, optimizer, make_batch(seed))
    assert_undone(model, optimizer, pixel)


@pytest.mark.parametrize(("way", "room"), [("late", 2**27), ("data", 0)])
def test_buffer_with_no_earlier_copy_is_left_finite(way, room, monkeypatch):
    monkeypatch.setattr(buffers, "_UNCHANGED_BYTES", room)
    model, optimizer = guarded(Average(way, 20_000))
    train_step(model, optimizer, make_batch(9, nan))
    train_step(model, optimizer, make_batch(0))
    assert optimizer.last_step().action == "apply"
    assert_undone(model, optimizer)


def test_buffer_that_is_too_large_to_copy_loses_its_nans(monkeypatch):
    monkeypatch.setattr(buffers, "_UNCHANGED_BYTES", 0)
    monkeypatch.setattr(buffers, "_LARGE_BYTES", 0)
    layer = nn.Identity()
    layer.register_buffer("bank", torch.ones(100_000))
    layer.register_buffer("constant", torch.full((100_000,), nan))
    model, optimizer = guarded(layer)
    for row, pixel in enumerate([2, nan]):
        layer.bank[row] = pixel
        train_step(model, optimizer, make_batch(9, pixel))
    assert layer.bank[:3].tolist() == [2, 0, 1]
    assert layer.constant.isnan().all()
    assert not Copies.of(layer).saved


def test_scale_that_the_program_stores_outlasts_a_loss_scalers_overflow():
    layer = nn.Identity()
    layer.register_buffer("variance", torch.ones(4))
    model, optimizer = guarded(layer)
    layer.variance.fill_(2.0**40)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    scaler.scale(model(1e3 * make_batch(0)).square().sum()).backward()
    scaler.step(optimizer)
    assert optimizer.last_step().reason == "overflow"
    assert layer.variance.tolist() == [2.0**40] * 4


def test_buffers_are_found_with_no_model_and_by_a_copy():
    model, optimizer = guarded(Average("in place"), gives_model=False)
    assert_undone(model, optimizer)
    assert_undone(*copy.deepcopy((model, optimizer)))


def test_load_and_change_of_dtype_set_what_comes_back():
    model, optimizer = guarded(Average("in place"))
    model[1].load_state_dict({"mean": torch.full((2, 4), 7.0)})
    model[1].double()
    model[2].double()
    assert_undone(model, optimizer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("steps", [0, 3])
def test_observers_range_goes_back(steps):
    model, optimizer = guarded(torch.ao.quantization.MovingAverageMinMaxObserver())
    for seed in range(steps):
        train_step(model, optimizer, make_batch(seed))
    assert_undone(model, optimizer)


def test_large_constant_is_not_copied_again():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "copy" in operator.__name__ or "clone" in operator.__name__:
                targets = args[0] if isinstance(args[0], list) else [args[0]]
                self.largest = max(self.largest, *(target.numel() for target in targets))
            return operator(*args, **(kwargs or {}))

    layer = nn.Identity()
    layer.register_buffer("mask", torch.full((512, 512), -math.inf).triu(1))
    model, optimizer = guarded(layer)
    with Sizes() as sizes:
        for seed in range(3):
            train_step(model, optimizer, make_batch(seed))
    assert 0 < sizes.largest < 1000
    assert_undone(model, optimizer)
