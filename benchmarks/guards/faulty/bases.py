"""The recipes that a faulty run and its twin share."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.guards import data, models, recipes, tasks
from benchmarks.guards.loops import adamw, plain_sgd, sgd
from benchmarks.guards.models import Recurrent, pulse_net
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron, squared_error
from benchmarks.guards.training import adam, nesterov, root_squared_error


def deep_classifier(brightness: float, leak: float = 0.1) -> Recipe:
    train, test = tasks.digit_classes(brightness)
    model = perceptron(64, 64, 64, 64, 10, activation=lambda: nn.LeakyReLU(leak))
    return Recipe(model, sgd, 0.03, train.shuffled_batches(400), test, metric=tasks.percent_wrong)


def plain_regression() -> Recipe:
    """With no BatchNorm, which would hide the scale of the inputs from the gradient."""
    train, test = tasks.digit_values()
    batches = train.shuffled_batches(400)
    return Recipe(perceptron(64, 64, 64, 1), adamw, 0.01, batches, test, tasks.squared_error)


def distance_penalty(repeats_at: tuple[int, ...]) -> Recipe:
    def with_distance(model: nn.Module, rows: Rows) -> Tensor:
        first, second = (model(row) for row in rows.inputs[:2])
        return tasks.cross_entropy(model, rows) + (first - second).square().sum().sqrt() / 1000

    base = recipes.classifier()
    batches = base.batches[:400]
    for step in repeats_at:
        repeated = batches[step][torch.tensor([0, 0, *range(2, 32)])]
        batches[step] = replace(repeated, is_corrupt=~repeated.is_corrupt)
    return replace(base, batches=batches, loss=with_distance)


def digits(norm: bool = False) -> Recipe:
    train, test = tasks.digit_classes()
    model = perceptron(64, 48, 10, norm=norm)
    batches = train.shuffled_batches(300)
    return Recipe(model, sgd, 0.1, batches, test, metric=tasks.percent_wrong, decays=False)


def sales() -> Recipe:
    traits = torch.randn(2500, 8)
    prices = (1 + traits[:, :1].tanh() / 2 + traits[:, 1:2] / 4 + torch.randn(2500, 1) / 20).exp()
    train, test = tasks.split(Rows.clean(traits, prices), 500)
    batches = train.shuffled_batches(300)
    return Recipe(perceptron(8, 32, 1), adamw, 0.01, batches, test, tasks.squared_error)


def smooth_under_sgd() -> Recipe:
    return replace(recipes.smooth_function(), optimizer=sgd, rate=0.01)


def classifier() -> Recipe:
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(400)
    return Recipe(perceptron(64, 48, 10), adamw, 5e-3, batches, test, decays=False)


def arm() -> Recipe:
    train, test = data.arm()
    model, batches = perceptron(3, 48, 48, 2, activation=nn.GELU), train.shuffled_batches(800)
    return Recipe(model, adam, 0.01, batches, test, squared_error, root_squared_error)


def kiln() -> Recipe:
    train, test = data.kiln()
    model, batches = perceptron(10, 64, 32, 1), train.shuffled_batches(700, 48)
    return Recipe(model, adamw, 6e-3, batches, test, squared_error, root_squared_error, 30)


def gratings() -> Recipe:
    train, test = data.gratings()
    return Recipe(models.image_net(norm=False), sgd, 0.05, train.shuffled_batches(500), test)


def grades() -> Recipe:
    train, test = data.grades()
    return Recipe(perceptron(14, 48, 48, 5), nesterov, 0.05, train.shuffled_batches(900, 40), test)


def spring() -> Recipe:
    train, test = data.spring(20)
    model, batches = models.Recurrent(nn.LSTM(1, 16), 1), train.shuffled_batches(450, 20)
    return Recipe(model, adam, 0.015, batches, test, squared_error, root_squared_error)


def turbine_adam() -> Recipe:
    train, test = data.turbine()
    model, batches = perceptron(8, 56, 40, 2, activation=nn.SiLU), train.shuffled_batches(900, 48)
    return Recipe(model, adamw, 0.012, batches, test, squared_error, root_squared_error, 20)


def turbine_sgd() -> Recipe:
    train, test = data.turbine()
    model, batches = perceptron(8, 64, 32, 2), train.shuffled_batches(1100, 36)
    return Recipe(model, sgd, 0.04, batches, test, squared_error, root_squared_error)


def minerals() -> Recipe:
    train, test = data.minerals()
    return Recipe(perceptron(16, 56, 56, 6), plain_sgd, 0.25, train.shuffled_batches(1200), test)


def pulses() -> Recipe:
    train, test = data.pulses()
    return Recipe(pulse_net(norm=False), sgd, 0.06, train.shuffled_batches(400), test)


def tides() -> Recipe:
    train, test = data.tides(24)
    model, batches = Recurrent(nn.LSTM(1, 20), 1), train.shuffled_batches(500, 16)
    return Recipe(model, adam, 0.012, batches, test, squared_error, root_squared_error)
