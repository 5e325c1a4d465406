"""Runs with bad data, in one burst or throughout. Each has the same run on clean data as twin."""

import math
from collections.abc import Callable, Container
from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import adamw, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted import data, models
from benchmarks.guards.scenarios.assorted.training import adam, nesterov, root_squared_error
from benchmarks.guards.tasks import Rows, perceptron, squared_error

Damage = Callable[[Tensor], Tensor]


def _spoiled(recipe: Recipe, steps: Container[int], field: str, damage: Damage) -> Recipe:
    def spoil(rows: Rows) -> Rows:
        changed = {field: damage(getattr(rows, field))}
        return replace(rows, is_corrupt=torch.ones_like(rows.is_corrupt), **changed)

    batches = [spoil(rows) if i in steps else rows for i, rows in enumerate(recipe.batches)]
    return replace(recipe, batches=batches)


def _at_random(recipe: Recipe, share: float, field: str, damage: Damage) -> Recipe:
    steps = {i for i, draw in enumerate(torch.rand(len(recipe.batches))) if draw < share}
    return _spoiled(recipe, steps, field, damage)


def _one_reads(value: float) -> Damage:
    return lambda values: values.put(torch.randint(values.numel(), ()), torch.tensor(value))


def _arm() -> Recipe:
    train, test = data.arm()
    model, batches = perceptron(3, 48, 48, 2, activation=nn.GELU), train.shuffled_batches(800)
    return Recipe(model, adam, 0.01, batches, test, squared_error, root_squared_error)


def _kiln() -> Recipe:
    train, test = data.kiln()
    model, batches = perceptron(10, 64, 32, 1), train.shuffled_batches(700, 48)
    return Recipe(model, adamw, 6e-3, batches, test, squared_error, root_squared_error, 30)


def _gratings() -> Recipe:
    train, test = data.gratings()
    return Recipe(models.image_net(norm=False), sgd, 0.05, train.shuffled_batches(500), test)


def _grades() -> Recipe:
    train, test = data.grades()
    return Recipe(perceptron(14, 48, 48, 5), nesterov, 0.05, train.shuffled_batches(900, 40), test)


def _spring() -> Recipe:
    train, test = data.spring(20)
    model, batches = models.Recurrent(nn.LSTM(1, 16), 1), train.shuffled_batches(450, 20)
    return Recipe(model, adam, 0.015, batches, test, squared_error, root_squared_error)


def clean_arm(run: Run) -> float:
    """Adam on the tip of a robot's arm"""
    return _arm().train(run)


def clean_kiln(run: Run) -> float:
    """AdamW on a kiln's temperature"""
    return _kiln().train(run)


def clean_gratings(run: Run) -> float:
    """SGD on striped images, with a conv net"""
    return _gratings().train(run)


def clean_grades(run: Run) -> float:
    """Nesterov SGD on a table of measurements"""
    return _grades().train(run)


def clean_spring(run: Run) -> float:
    """An LSTM under Adam follows a spring"""
    return _spring().train(run)


def tip_in_millimetres(run: Run) -> float:
    """Under Adam, 12 batches from step 18 have their targets in millimetres"""
    return _spoiled(_arm(), range(18, 30), "targets", lambda tip: 1000 * tip).train(run)


def images_as_bytes(run: Run) -> float:
    """Under SGD, 2 batches in mid-run have pixels from 0 to 255"""

    def as_bytes(images: Tensor) -> Tensor:
        return (128 + 50 * images).clamp(0, 255).round()

    return _spoiled(_gratings(), range(230, 232), "inputs", as_bytes).train(run)


def kiln_in_kelvin(run: Run) -> float:
    """Under AdamW, 24 late batches have 273 added to their targets"""
    return _spoiled(_kiln(), range(570, 594), "targets", lambda heat: heat + 273.15).train(run)


def unscaled_table(run: Run) -> float:
    """Under SGD, 50 batches in mid-run have columns that were never standardised"""
    units = torch.logspace(0, 2.5, 14)
    return _spoiled(_grades(), range(380, 430), "inputs", lambda x: (x + 3) * units).train(run)


def joints_in_degrees(run: Run) -> float:
    """Under Adam, 7 batches at two thirds of the run have their angles in degrees"""
    return _spoiled(_arm(), range(530, 537), "inputs", torch.rad2deg).train(run)


def missing_temperatures(run: Run) -> float:
    """Under AdamW, 30% of the batches have a target of -9999"""
    return _at_random(_kiln(), 0.3, "targets", _one_reads(-9999.0)).train(run)


def saturated_gauge(run: Run) -> float:
    """Under SGD, every 17th batch has an input of 32,767"""
    return _spoiled(_grades(), range(11, 900, 17), "inputs", _one_reads(32767.0)).train(run)


def dropped_readings(run: Run) -> float:
    """An LSTM has a NaN among its inputs in 12% of the batches"""
    return _at_random(_spring(), 0.12, "inputs", _one_reads(math.nan)).train(run)


def loose_amplifier(run: Run) -> float:
    """An LSTM's targets have 100 times the gain for 4 batches in every 45"""
    steps = {step for step in range(450) if step % 45 in range(30, 34)}
    return _spoiled(_spring(), steps, "targets", lambda place: 100 * place).train(run)


def hot_pixels(run: Run) -> float:
    """A conv net under SGD sees a pixel of 4,095 in 8% of the batches"""
    return _at_random(_gratings(), 0.08, "inputs", _one_reads(4095.0)).train(run)


FAULTY: dict[Scenario, Scenario | None] = {
    tip_in_millimetres: clean_arm,
    images_as_bytes: clean_gratings,
    kiln_in_kelvin: clean_kiln,
    unscaled_table: clean_grades,
    joints_in_degrees: clean_arm,
    missing_temperatures: clean_kiln,
    saturated_gauge: clean_grades,
    dropped_readings: clean_spring,
    loose_amplifier: clean_spring,
    hot_pixels: clean_gratings,
}
