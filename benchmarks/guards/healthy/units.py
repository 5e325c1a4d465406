"""Healthy runs whose losses are in unusual units, or have an unusual zero."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.guards import recipes, tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, cosine, evaluate, fit, sgd
from benchmarks.guards.tasks import Rows, perceptron


def _classify(
    run: Run, optimizer: Callable[[nn.Module], Optimizer], scale: float = 1, offset: float = 0
) -> float:
    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return scale * tasks.cross_entropy(model, rows) + offset

    train, test = tasks.digit_classes()
    model = perceptron(64, 64, 10)
    fit(run, model, optimizer(model), train.shuffled_batches(200), loss, cosine(200))
    return evaluate(model, test)


@case()
def tiny_units(run: Run) -> float:
    """A loss near 1e-8 under SGD, with a rate to match"""
    return _classify(run, functools.partial(sgd, rate=2e7), scale=1e-8)


@case()
def huge_units(run: Run) -> float:
    """A loss near 1e8 under SGD, with a rate to match"""
    return _classify(run, functools.partial(sgd, rate=2e-9), scale=1e8)


@case()
def prices(run: Run) -> float:
    """AdamW on squared errors in dollars, near 1e10"""

    def error(model: nn.Module, rows: Rows) -> Tensor:
        return torch.square(1e5 * (model(rows.inputs) - rows.targets / 3)).mean()

    train, test = tasks.digit_values()
    model = perceptron(64, 64, 1)
    fit(run, model, adamw(model, 0.01), train.shuffled_batches(300), error, cosine(300))
    return evaluate(model, test, error)


@case()
def offset_loss(run: Run) -> float:
    """A loss with a constant of 10,000 added"""
    return _classify(run, functools.partial(adamw, rate=0.01), offset=1e4)


@case()
def loss_from_zero(run: Run) -> float:
    """SGD on the loss less that of a blind guess, which starts at zero and goes below"""
    return _classify(run, functools.partial(sgd, rate=0.2), offset=-2.3026)


@case()
def negative_loss(run: Run) -> float:
    """A likelihood that crosses zero while its gradient grows"""
    return recipes.negative_loss().train(run)
