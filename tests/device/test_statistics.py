"""Running statistics, with the verdict on the device."""

import math

import pytest
import torch
from torch import nn, optim

from pymonitor import MonitoredOptimizer, Policy
from pymonitor.model import buffers
from tests.model.test_buffers import REPAIRS
from tests.support import assert_bit_identical, make_batch, make_norm_model, snapshot, train_step

VALUES = [1, 1.5, math.nan, 1.2, 1e9, 1.1, math.inf]


def with_statistics(device, layers, dtype=torch.float32):
    model = nn.ModuleList(nn.BatchNorm1d(3) for _ in range(layers)).to(device, dtype)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    return model, MonitoredOptimizer(optim.AdamW(model.parameters()), model)


def forward_with(model, value):
    for layer in model:
        layer.num_batches_tracked += 1
    model[-1].running_mean.fill_(value)


@pytest.mark.sanitized
@pytest.mark.parametrize(("layers", "dtype"), [(2, torch.bfloat16), (60, torch.float32)])
def test_statistics_are_restored_with_no_read(card, layers, dtype):
    model, optimizer = with_statistics(card.device, layers, dtype)
    with card.no_reads():
        for value in VALUES:
            forward_with(model, value)
            optimizer.step()
    assert optimizer.sync_free
    assert optimizer.last_step().layer == str(layers - 1)
    assert {layer.num_batches_tracked.item() for layer in model} == {4}
    assert model[-1].running_mean.tolist() == pytest.approx([1.1] * 3, rel=0.01)


def test_real_forward_pass_is_undone(card):
    policy = Policy(on_spike="skip")
    model = make_norm_model(card.device)
    optimizer = MonitoredOptimizer(optim.AdamW(model.parameters()), model, policy=policy)
    train_step(model, optimizer, make_batch(0).to(card.device))
    before = snapshot(model, optimizer)
    train_step(model, optimizer, make_batch(1, 1e6).to(card.device))
    assert_bit_identical(snapshot(model, optimizer), before)


def test_wide_layer_is_restored_to_its_last_channel(card):
    model = nn.ModuleList([nn.BatchNorm1d(1000)]).to(card.device)
    optimizer = MonitoredOptimizer(optim.SGD(model.parameters()), model)
    for value in (2, math.nan):
        forward_with(model, value)
        optimizer.step()
    assert model[0].running_mean.tolist() == [2] * 1000


@pytest.mark.parametrize(("values", "expected"), [([1, 50, 45], 1), ([1, 50, 95, 90], 90)])
def test_jump_is_taken_back_with_no_read_if_it_stood_alone(card, values, expected):
    model, optimizer = with_statistics(card.device, 2)
    with card.no_reads():
        for value in [*values, math.nan]:
            forward_with(model, value)
            optimizer.step()
    assert model[-1].running_mean.tolist() == [expected] * 3


def test_edit_before_a_bad_batch_is_what_comes_back(card):
    model = make_norm_model(card.device)
    optimizer = MonitoredOptimizer(optim.AdamW(model.parameters()), model)
    sound, bad = make_batch(0).to(card.device), make_batch(1, math.nan).to(card.device)
    train_step(model, optimizer, sound)
    with card.no_reads():
        model[1].running_var.fill_(500)
        train_step(model, optimizer, bad)
    assert model[1].running_var.tolist() == [500] * 6


def test_weights_that_are_loaded_through_data_outlast_a_first_skip(card):
    model = make_norm_model(card.device)
    optimizer = MonitoredOptimizer(optim.AdamW(model.parameters()), model)
    model[1].running_var.data.fill_(500)
    train_step(model, optimizer, make_batch(1, math.nan).to(card.device))
    assert model[1].running_var.tolist() == [500] * 6


@pytest.mark.sanitized
def test_buffer_that_is_too_large_to_copy_loses_its_nans_with_no_read(card, monkeypatch):
    monkeypatch.setattr(buffers, "_UNCHANGED_BYTES", 0)
    monkeypatch.setattr(buffers, "_LARGE_BYTES", 0)
    model = nn.Linear(1, 1).to(card.device)
    model.register_buffer("bank", torch.ones(70_000).to(card.device))
    optimizer = MonitoredOptimizer(optim.AdamW(model.parameters()), model)
    for row, value in enumerate([2.0, math.nan], -3):
        model.weight.grad = torch.full_like(model.weight, value)
        with card.no_reads():
            model.bank[row].fill_(value)
            optimizer.step()
    assert model.bank[-3:].tolist() == [2, 0, 1]


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_other_buffers_are_repaired_as_on_the_host_with_no_read(card, dtype):
    model = nn.Linear(1, 1).to(card.device)
    cases = [*REPAIRS, ([1] * 140_000, [2] * 139_999 + [math.nan], [2] * 139_999 + [1])]
    befores, afters, expected = (
        [torch.tensor(case[part], dtype=dtype).to(card.device) for case in cases]
        for part in range(3)
    )
    for index, before in enumerate(befores):
        model.register_buffer(f"buffer{index}", torch.full_like(before, 9))
    optimizer = MonitoredOptimizer(optim.AdamW(model.parameters()), model)
    for gradient, values in ((1.0, befores), (math.nan, afters)):
        model.weight.grad = torch.full_like(model.weight, gradient)
        with card.no_reads():
            for buffer, value in zip(model.buffers(), values, strict=True):
                buffer.copy_(value)
            optimizer.step()
    for buffer, value in zip(model.buffers(), expected, strict=True):
        torch.testing.assert_close(buffer.cpu(), value.cpu(), rtol=0, atol=0, equal_nan=True)
