"""The gradient's product with the way from a snapshot, however the program treats its gradients."""

import pytest
import torch
from torch import nn

from pymonitor import _native
from tests.rewind.training import Training


def slope_of(step, monkeypatch):
    """Of the first checked step on new data, which `step` makes in its own way."""
    run, slopes = Training().until(100), []
    run.relabel = lambda targets: 300 - targets
    run.until(103)
    advance = _native.Rewinder.advance

    def note(self, state, rate, slope, next_step):
        slopes.append(slope)
        return advance(self, state, rate, slope, next_step)

    run.optimizer.zero_grad()
    with monkeypatch.context() as patch:
        patch.setattr(_native.Rewinder, "advance", note)
        step(run, run.loss_at(103))
    return slopes[0]


def plainly(run, loss):
    loss.backward()
    run.optimizer.step(loss=loss)


def clipping(run, loss):
    loss.backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 1e-3)
    run.optimizer.step(loss=loss)


def accumulating(run, loss):
    for _ in range(4):
        (loss / 4).backward(retain_graph=True)
    run.optimizer.step(loss=loss)


def scaling(run, loss, unscales=False):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(loss).backward()
    if unscales:
        scaler.unscale_(run.optimizer)
    scaler.step(run.optimizer, loss=loss)


def unscaling(run, loss):
    scaling(run, loss, unscales=True)


def assigning(run, loss):
    weights = list(run.model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient
    run.optimizer.step(loss=loss)


@pytest.mark.parametrize("step", [clipping, accumulating, scaling, unscaling, assigning])
def test_it_is_that_of_the_plain_loop(step, monkeypatch):
    expected = slope_of(plainly, monkeypatch)
    assert abs(expected) > 1
    assert slope_of(step, monkeypatch) == pytest.approx(expected, rel=1e-4)
