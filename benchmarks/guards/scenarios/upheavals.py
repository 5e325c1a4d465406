"""Healthy runs whose loss or steps jump by design."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks.guards import tasks
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, cosine, evaluate, fit, sgd
from benchmarks.guards.tasks import Rows, perceptron


def layer_resets(run: Run) -> float:
    """The last two layers are drawn anew every 80 steps of SGD, the last time 30 from the end"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 48, 48, 10, norm=True)

    def batches() -> Iterator[Rows]:
        for index, rows in enumerate(train.shuffled_batches(190, size=64)):
            if index in (80, 160):
                model[3].reset_parameters()
                model[6].reset_parameters()
            yield rows

    fit(run, model, sgd(model, 0.1), batches())
    return evaluate(model, test)


def _running_totals(count: int, length: int) -> Rows:
    values = torch.randn(count, length, 1)
    return Rows.clean(values, values.cumsum(dim=1))


class _Integrator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.recurrence = nn.LSTM(1, 16, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, values: Tensor) -> Tensor:
        return self.head(self.recurrence(values)[0])


def growing_sequences(run: Run) -> float:
    """An LSTM keeps a running total, over sequences that grow from 3 to 12 to 48 steps"""
    stages = ((3, 60), (12, 35), (48, 35))
    batches = [_running_totals(16, length) for length, steps in stages for _ in range(steps)]
    model = _Integrator()
    fit(run, model, adamw(model, 0.02), batches, tasks.squared_error, cosine(len(batches)))
    return evaluate(model, _running_totals(500, 48), tasks.squared_error)


def _temperatures(count: int, in_fahrenheit: bool) -> Rows:
    readings = torch.randn(count, 6)
    celsius = 12 + 6 * readings[:, :1].tanh() + 2 * readings[:, 1:2] + torch.randn(count, 1) / 4
    return Rows.clean(readings, 32 + 1.8 * celsius if in_fahrenheit else celsius)


def fahrenheit(run: Run) -> float:
    """AdamW has settled on degrees Celsius when the last 100 steps move to Fahrenheit"""
    batches = [_temperatures(32, in_fahrenheit=index >= 200) for index in range(300)]
    model = perceptron(6, 48, 1)
    fit(run, model, adamw(model, 0.03), batches, tasks.squared_error)
    return evaluate(model, _temperatures(1000, in_fahrenheit=True), tasks.squared_error)


def rprop(run: Run) -> float:
    """Full-batch Rprop, whose steps grow geometrically whatever the size of the gradient"""
    points = 4 * torch.rand(800, 2) - 2
    heights = (2 * points[:, :1]).sin() * points[:, 1:] + 5
    train, test = tasks.split(Rows.clean(points, heights), 400)
    model = perceptron(2, 32, 32, 1, activation=nn.Tanh)
    fit(run, model, torch.optim.Rprop(model.parameters()), [train] * 150, tasks.squared_error)
    return evaluate(model, test, tasks.squared_error)


HEALTHY = (layer_resets, growing_sequences, fahrenheit, rprop)
