"""Plain recurrent nets whose gradients explode. The data is clean."""

import torch
from torch import Tensor, nn

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import plain_sgd, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted import data, models
from benchmarks.guards.scenarios.assorted.training import adam, root_squared_error
from benchmarks.guards.tasks import squared_error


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


def identity_rnn_sums(run: Run) -> float:
    """A ReLU RNN that starts from the identity adds marked values, under SGD with momentum"""
    train, test = data.marked_sums(16)
    cell = nn.RNN(2, 24, nonlinearity="relu")
    nn.init.eye_(cell.weight_hh_l0)
    model, batches = models.Recurrent(cell, 1, last_only=True), train.shuffled_batches(650)
    recipe = Recipe(model, sgd, 0.04, batches, test, squared_error, root_squared_error, 150)
    return recipe.train(run)


def ringing_rnn(run: Run) -> float:
    """A tanh RNN follows a spring for 40 moments, while SGD warms up to a high rate"""
    train, test = data.spring(40)
    model, batches = models.Recurrent(nn.RNN(1, 24), 1), train.shuffled_batches(350, 16)
    recipe = Recipe(model, sgd, 0.33, batches, test, squared_error, root_squared_error, 120)
    return recipe.train(run)


def unstable_state_space(run: Run) -> float:
    """A linear recurrence under plain SGD follows a spring for 60 moments"""
    train, test = data.spring(60)
    model, batches = _StateSpace(12), train.shuffled_batches(400, 12)
    return Recipe(model, plain_sgd, 0.14, batches, test, squared_error, root_squared_error).train(
        run
    )


def long_recordings(run: Run) -> float:
    """A ReLU RNN under Adam sees 8 moments at a time, but 120 in every 25th batch"""
    (short, _), (long, test) = data.spring(8), data.spring(120)
    batches = short.shuffled_batches(500, 20)
    batches[24::25] = long.shuffled_batches(20, 20)
    model = models.Recurrent(nn.RNN(1, 24, nonlinearity="relu"), 1)
    return Recipe(model, adam, 0.02, batches, test, squared_error, root_squared_error).train(run)


FAULTY: dict[Scenario, Scenario | None] = dict.fromkeys(
    (identity_rnn_sums, ringing_rnn, unstable_state_space, long_recordings)
)
