"""Runs on clean data that blow up: likelihoods that sharpen, and recurrences that explode."""

from torch import nn

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.held_out import data
from benchmarks.guards.loops import sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted import training
from benchmarks.guards.scenarios.assorted.data import crescent
from benchmarks.guards.scenarios.assorted.models import CouplingFlow, Recurrent
from benchmarks.guards.scenarios.assorted.training import adam, perplexity, root_squared_error
from benchmarks.guards.tasks import perceptron, squared_error


def sharpening_turbine(run: Run) -> float:
    """Under SGD, a Gaussian likelihood of a turbine's output goes negative and blows up"""
    train, test = data.turbine(0.03)
    model, batches = perceptron(8, 48, 48, 4, activation=nn.SiLU), train.shuffled_batches(800, 48)
    loss = training.gaussian_loss
    return Recipe(model, sgd, 0.07, batches, test, loss, perplexity(loss), 100).train(run)


def sharpening_crescent(run: Run) -> float:
    """Under SGD, a coupling flow's loss on a thin crescent goes negative and blows up"""
    train, test = crescent(0.02)
    batches, loss = train.shuffled_batches(550, 64), training.flow_loss
    return Recipe(CouplingFlow(3), sgd, 0.02, batches, test, loss, perplexity(loss), 150).train(run)


def sharpening_small_batches(run: Run) -> float:
    """Under Adam, a Gaussian likelihood on small batches goes negative and blows up"""
    train, test = data.turbine(0.02)
    model, batches = (
        perceptron(8, 64, 64, 64, 4, activation=nn.SiLU),
        train.shuffled_batches(700, 16),
    )
    loss = training.gaussian_loss
    return Recipe(model, adam, 0.04, batches, test, loss, perplexity(loss), 300).train(run)


def reservoir_relu_recurrence(run: Run) -> float:
    """Under SGD, a ReLU recurrence that tracks a reservoir for 36 days explodes"""
    train, test = data.reservoir(36)
    model = Recurrent(nn.RNN(1, 24, nonlinearity="relu"), 1)
    batches = train.shuffled_batches(250, 16)
    return Recipe(model, sgd, 0.02, batches, test, squared_error, root_squared_error).train(run)


def reservoir_tanh_recurrence(run: Run) -> float:
    """Under SGD, the gradients of a tanh recurrence over 30 days explode"""
    train, test = data.reservoir(30)
    model, batches = Recurrent(nn.RNN(1, 32), 1), train.shuffled_batches(300, 16)
    recipe = Recipe(model, sgd, 0.08, batches, test, squared_error, root_squared_error)
    return recipe.train(run)


def reservoir_adam_recurrence(run: Run) -> float:
    """Under Adam, a ReLU recurrence that tracks a reservoir for 60 days explodes"""
    train, test = data.reservoir(60)
    model = Recurrent(nn.RNN(1, 48, nonlinearity="relu"), 1)
    batches = train.shuffled_batches(180, 12)
    return Recipe(model, adam, 0.02, batches, test, squared_error, root_squared_error).train(run)


FAULTY: dict[Scenario, Scenario | None] = {
    sharpening_turbine: None,
    sharpening_crescent: None,
    sharpening_small_batches: None,
    reservoir_relu_recurrence: None,
    reservoir_tanh_recurrence: None,
    reservoir_adam_recurrence: None,
}
