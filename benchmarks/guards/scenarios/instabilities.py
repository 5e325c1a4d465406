"""Sound data, and a model that throws itself off unless its steps are held down."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.guards import tasks
from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import adamw, plain_sgd, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron


def _gaussian(model: nn.Module, rows: Rows) -> Tensor:
    mean, log_scale = model(rows.inputs).chunk(2, dim=1)
    return (log_scale + ((rows.targets - mean) / log_scale.exp()).square() / 2).mean()


def _laplace(model: nn.Module, rows: Rows) -> Tensor:
    mean, log_scale = model(rows.inputs).chunk(2, dim=1)
    return (log_scale + (rows.targets - mean).abs() / log_scale.exp()).mean()


def _likelihood(loss: tasks.Score, rate: float, noise: float) -> Recipe:
    def rows(count: int) -> Rows:
        inputs = torch.randn(count, 3)
        spread = noise * (1 + inputs[:, 2:].abs())
        return Rows.clean(
            inputs, inputs[:, :1].tanh() * inputs[:, 1:2] + spread * torch.randn(count, 1)
        )

    def metric(model: nn.Module, rows: Rows) -> Tensor:
        return loss(model, rows).exp()

    batches = [rows(32) for _ in range(500)]
    return Recipe(
        perceptron(3, 32, 32, 2), sgd, rate, batches, rows(2000), loss, metric, warm_up=30
    )


def shrinking_variance(run: Run) -> float:
    """A Gaussian likelihood under SGD goes below zero, and sharpens until a batch throws it"""
    return _likelihood(_gaussian, 0.03, 0.05).train(run)


def shrinking_variance_hot(run: Run) -> float:
    """The same at three times the rate"""
    return _likelihood(_gaussian, 0.09, 0.05).train(run)


def shrinking_scale(run: Run) -> float:
    """The same with a Laplace likelihood and less noise"""
    return _likelihood(_laplace, 0.05, 0.02).train(run)


def shrinking_variance_adam(run: Run) -> float:
    """The Gaussian one under AdamW at a high rate"""
    return replace(_likelihood(_gaussian, 0.05, 0.02), optimizer=adamw).train(run)


class _Adder(nn.Module):
    def __init__(self, nonlinearity: str, gain: float) -> None:
        super().__init__()
        self.recurrence = nn.RNN(1, 24, nonlinearity=nonlinearity, batch_first=True)
        self.head = nn.Linear(24, 1)
        nn.init.orthogonal_(self.recurrence.weight_hh_l0, gain)

    def forward(self, series: Tensor) -> Tensor:
        return self.head(self.recurrence(series)[1][0])


def _adding(nonlinearity: str, gain: float, rate: float) -> Recipe:
    def rows(count: int) -> Rows:
        series = torch.randn(count, 20, 1)
        return Rows.clean(series, series.sum(1) / 20**0.5 + 0.2 * torch.randn(count, 1))

    batches, model = [rows(32) for _ in range(250)], _Adder(nonlinearity, gain)
    return Recipe(model, sgd, rate, batches, rows(1000), tasks.squared_error)


def exploding_adder(run: Run) -> float:
    """A ReLU recurrence learns to add up 20 numbers under SGD, and explodes"""
    return _adding("relu", 1, 0.03).train(run)


def chaotic_adder(run: Run) -> float:
    """The same with tanh, under plain SGD"""
    return replace(_adding("tanh", 1.2, 0.1), optimizer=plain_sgd).train(run)


def exploding_adder_adam(run: Run) -> float:
    """The ReLU one under AdamW at a high rate"""
    return replace(_adding("relu", 1, 0.05), optimizer=adamw).train(run)


FAULTY: dict[Scenario, Scenario | None] = dict.fromkeys(
    (
        *(shrinking_variance, shrinking_variance_hot, shrinking_scale, shrinking_variance_adam),
        *(exploding_adder, chaotic_adder, exploding_adder_adam),
    )
)
