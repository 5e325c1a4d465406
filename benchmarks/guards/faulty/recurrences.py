"""Plain recurrent nets whose gradients explode. The data is clean."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.guards import data, models, tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, plain_sgd, sgd
from benchmarks.guards.models import Recurrent
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, squared_error
from benchmarks.guards.training import adam, root_squared_error


@case()
def exploding_recurrence(run: Run) -> float:
    """A recurrent net with ReLU, whose gradient explodes under SGD"""
    train, test = tasks.digit_classes()
    model = tasks.RowReader(row_length=4, nonlinearity="relu")
    nn.init.eye_(model.recurrence.weight_hh_l0)
    batches = train.shuffled_batches(200)
    return Recipe(model, sgd, 0.07, batches, test, metric=tasks.percent_wrong).train(run)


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


@case()
def exploding_adder(run: Run) -> float:
    """A ReLU recurrence learns to add up 20 numbers under SGD, and explodes"""
    return _adding("relu", 1, 0.03).train(run)


@case()
def chaotic_adder(run: Run) -> float:
    """The same with tanh, under plain SGD"""
    return replace(_adding("tanh", 1.2, 0.1), optimizer=plain_sgd).train(run)


@case()
def exploding_adder_adam(run: Run) -> float:
    """The ReLU one under AdamW at a high rate"""
    return replace(_adding("relu", 1, 0.05), optimizer=adamw).train(run)


class _StateSpace(nn.Module):
    """A linear recurrence, with nothing to keep its eigenvalues inside the unit circle."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.drive = nn.Linear(1, width, bias=False)
        self.transition = nn.Parameter(nn.init.orthogonal_(torch.empty(width, width), 0.5))
        self.head = nn.Linear(width, 1)

    def forward(self, pushes: Tensor) -> Tensor:
        first, *later = self.drive(pushes).unbind(1)
        states = [first]
        for drive in later:
            states.append(drive.addmm(states[-1], self.transition))
        return self.head(torch.stack(states, dim=1))


@case()
def identity_rnn_sums(run: Run) -> float:
    """A ReLU RNN that starts from the identity adds marked values, under SGD with momentum"""
    train, test = data.marked_sums(16)
    cell = nn.RNN(2, 24, nonlinearity="relu")
    nn.init.eye_(cell.weight_hh_l0)
    model, batches = models.Recurrent(cell, 1, last_only=True), train.shuffled_batches(650)
    recipe = Recipe(model, sgd, 0.04, batches, test, squared_error, root_squared_error, 150)
    return recipe.train(run)


@case()
def ringing_rnn(run: Run) -> float:
    """A tanh RNN follows a spring for 40 moments, while SGD warms up to a high rate"""
    train, test = data.spring(40)
    model, batches = models.Recurrent(nn.RNN(1, 24), 1), train.shuffled_batches(350, 16)
    recipe = Recipe(model, sgd, 0.33, batches, test, squared_error, root_squared_error, 120)
    return recipe.train(run)


@case()
def unstable_state_space(run: Run) -> float:
    """A linear recurrence under plain SGD follows a spring for 60 moments"""
    train, test = data.spring(60)
    model, batches = _StateSpace(12), train.shuffled_batches(400, 12)
    return Recipe(model, plain_sgd, 0.14, batches, test, squared_error, root_squared_error).train(
        run
    )


@case()
def long_recordings(run: Run) -> float:
    """A ReLU RNN under Adam sees 8 moments at a time, but 120 in every 25th batch"""
    (short, _), (long, test) = data.spring(8), data.spring(120)
    batches = short.shuffled_batches(500, 20)
    batches[24::25] = long.shuffled_batches(20, 20)
    model = models.Recurrent(nn.RNN(1, 24, nonlinearity="relu"), 1)
    return Recipe(model, adam, 0.02, batches, test, squared_error, root_squared_error).train(run)


@case(is_held_out=True)
def reservoir_relu_recurrence(run: Run) -> float:
    """Under SGD, a ReLU recurrence that tracks a reservoir for 36 days explodes"""
    train, test = data.reservoir(36)
    model = Recurrent(nn.RNN(1, 24, nonlinearity="relu"), 1)
    batches = train.shuffled_batches(250, 16)
    return Recipe(model, sgd, 0.02, batches, test, squared_error, root_squared_error).train(run)


@case(is_held_out=True)
def reservoir_tanh_recurrence(run: Run) -> float:
    """Under SGD, the gradients of a tanh recurrence over 30 days explode"""
    train, test = data.reservoir(30)
    model, batches = Recurrent(nn.RNN(1, 32), 1), train.shuffled_batches(300, 16)
    recipe = Recipe(model, sgd, 0.08, batches, test, squared_error, root_squared_error)
    return recipe.train(run)


@case(is_held_out=True)
def reservoir_adam_recurrence(run: Run) -> float:
    """Under Adam, a ReLU recurrence that tracks a reservoir for 60 days explodes"""
    train, test = data.reservoir(60)
    model = Recurrent(nn.RNN(1, 48, nonlinearity="relu"), 1)
    batches = train.shuffled_batches(180, 12)
    return Recipe(model, adam, 0.02, batches, test, squared_error, root_squared_error).train(run)
