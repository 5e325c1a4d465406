"""Healthy runs whose data changes for good, so that their history says little."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.guards import data, models, recipes, tasks
from benchmarks.guards.case import case
from benchmarks.guards.damage import Change, inputs_times, targets_plus, targets_times
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, cosine, evaluate, fit, plain_sgd, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron, squared_error
from benchmarks.guards.training import adam, nesterov, root_squared_error


@case()
def new_source(run: Run) -> float:
    """From step 300 on, the data has 2.5 times the contrast"""
    later, test = tasks.digit_halves(contrast=2.5, offset=-1)
    batches = tasks.digit_halves()[0].shuffled_batches(300) + later.shuffled_batches(200)
    model = perceptron(32, 64, 64, 32)
    return Recipe(model, sgd, 0.1, batches, test, tasks.squared_error, decays=False).train(run)


@case()
def new_classes(run: Run) -> float:
    """AdamW learns three digits to a loss near zero, and then has 80 steps for all ten"""
    train, test = tasks.digit_classes()
    batches = train[train.targets < 3].shuffled_batches(400) + train.shuffled_batches(80)
    model = perceptron(64, 64, 10)
    fit(run, model, adamw(model, 5e-3), batches)
    return evaluate(model, test)


@case()
def recalibration(run: Run) -> float:
    """SGD fits a sensor to the last digit, and then has 40 steps to follow its replacement"""

    def readings(count: int, response: torch.Tensor, noise: float) -> Rows:
        inputs = torch.randn(count, 8)
        return Rows.clean(inputs, inputs @ response + noise * torch.randn(count, 1))

    old, new = torch.randn(2, 8, 1)
    batches = [readings(16, old, 1e-4) for _ in range(400)]
    batches += [readings(16, new, 0.1) for _ in range(40)]
    model = nn.Linear(8, 1)
    fit(run, model, plain_sgd(model, 0.05), batches, tasks.squared_error)
    return evaluate(model, readings(1000, new, 0.1), tasks.squared_error)


@case()
def curriculum(run: Run) -> float:
    """A curriculum whose numbers grow tenfold at each of three stages"""

    def problems(count: int, size: float) -> Rows:
        numbers = size * (2 * torch.rand(count, 4) - 1)
        return Rows.clean(numbers, numbers.amax(dim=1, keepdim=True))

    batches = [problems(32, size) for size in (0.1, 1, 10, 100) for _ in range(120)]
    model, test = perceptron(4, 48, 1), problems(1000, 100)
    return Recipe(model, adamw, 0.01, batches, test, tasks.squared_error).train(run)


def _linear_map() -> Recipe:
    response = torch.randn(8, 1) / 3

    def rows(count: int) -> Rows:
        inputs = torch.randn(count, 8)
        return Rows.clean(inputs, inputs @ response + 0.2 * torch.randn(count, 1))

    batches = [rows(32) for _ in range(400)]
    return Recipe(perceptron(8, 1), plain_sgd, 0.03, batches, rows(2000), tasks.squared_error)


def _for_good(recipe: Recipe, start: int, change: Change) -> Recipe:
    batches = [*recipe.batches[:start], *map(change, recipe.batches[start:])]
    return replace(recipe, batches=batches, held_out=change(recipe.held_out))


@case()
def thirtyfold_for_good(run: Run) -> float:
    """From step 200 of 400, AdamW's targets are 30 times as large"""
    return _for_good(recipes.smooth_function(), 200, targets_times(30)).train(run)


@case()
def offset_for_good(run: Run) -> float:
    """From step 250 of 400, AdamW's targets have 20 added"""
    return _for_good(recipes.smooth_function(), 250, targets_plus(20)).train(run)


@case()
def tenfold_for_good(run: Run) -> float:
    """From step 200 of 400, the targets of a linear map under SGD are 10 times as large"""
    return _for_good(_linear_map(), 200, targets_times(10)).train(run)


@case()
def brighter_for_good(run: Run) -> float:
    """From step 250 of 400, an inpainter's inputs are 16 times as bright"""
    return _for_good(recipes.inpainter(), 250, inputs_times(16)).train(run)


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


@case()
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


@case()
def fahrenheit(run: Run) -> float:
    """AdamW has settled on degrees Celsius when the last 100 steps move to Fahrenheit"""
    batches = [_temperatures(32, in_fahrenheit=index >= 200) for index in range(300)]
    model = perceptron(6, 48, 1)
    fit(run, model, adamw(model, 0.03), batches, tasks.squared_error)
    return evaluate(model, _temperatures(1000, in_fahrenheit=True), tasks.squared_error)


@case()
def longer_arm(run: Run) -> float:
    """A regressor that has converged moves for good to an arm 12 times as long, at step 550"""
    (short, _), (long, test) = data.arm(), data.arm(12)
    batches = short.shuffled_batches(550) + long.shuffled_batches(550)
    model = perceptron(3, 64, 64, 2)
    return Recipe(model, adam, 0.01, batches, test, squared_error, root_squared_error).train(run)


@case()
def replaced_camera(run: Run) -> float:
    """A conv net's images come for good from a brighter, blurred camera, at step 260 of 560"""
    (old, _), (new, test) = data.gratings(), data.gratings(blur=True)
    batches = old.shuffled_batches(260) + new.shuffled_batches(300)
    return Recipe(models.image_net(norm=True), nesterov, 0.03, batches, test).train(run)


@case()
def lengthening_sums(run: Run) -> float:
    """An LSTM under RMSprop adds marked values, in sequences of 3, then 7, then 16"""
    stages = ((3, 150), (7, 120), (16, 230))
    batches = [b for n, steps in stages for b in data.marked_sums(n)[0].shuffled_batches(steps)]
    model = models.Recurrent(nn.LSTM(2, 16), 1, last_only=True)
    optimizer = torch.optim.RMSprop(model.parameters(), 0.012)
    fit(run, model, optimizer, batches, squared_error, cosine(len(batches)))
    return evaluate(model, data.marked_sums(16)[1], root_squared_error)


@case(is_held_out=True)
def tides_lengthening_windows(run: Run) -> float:
    """An LSTM forecasts tides with a loss summed over time, on windows of 4, 12 and 36 readings"""

    def summed(model: nn.Module, rows: Rows) -> Tensor:
        return squared_error(model, rows) * rows.inputs.shape[1]

    batches = [rows for n in (4, 12, 36) for rows in data.tides(n)[0].shuffled_batches(150, 16)]
    model, test = models.Recurrent(nn.LSTM(1, 20), 1), data.tides(36)[1]
    return Recipe(model, adam, 0.015, batches, test, summed, root_squared_error).train(run)


@case(is_held_out=True)
def spectrometer_swapped(run: Run) -> float:
    """SGD with momentum sorts minerals, and the data move to another spectrometer in mid-run"""
    train, test = data.minerals(1.0)
    batches = data.minerals()[0].shuffled_batches(550, 64) + train.shuffled_batches(650, 64)
    return Recipe(perceptron(16, 64, 32, 6), sgd, 0.04, batches, test).train(run)
