"""Runs with bad batches, in one burst or throughout. Each has its run on clean data as twin."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.guards.damage import damaged
from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.held_out import data
from benchmarks.guards.held_out.labelled import pulse_net
from benchmarks.guards.loops import adamw, plain_sgd, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted.models import Recurrent
from benchmarks.guards.scenarios.assorted.training import adam, root_squared_error
from benchmarks.guards.tasks import perceptron, squared_error

Damage = Callable[[Tensor], Tensor]


def _sprinkled(recipe: Recipe, gap: int, field: str, value: float) -> Recipe:
    """One element is replaced in one batch of `gap`, at random."""

    def damage(values: Tensor) -> Tensor:
        return values.put(torch.randint(values.numel(), ()), torch.tensor(value))

    count = len(recipe.batches)
    return damaged(recipe, torch.randperm(count)[: count // gap].tolist(), field, damage)


def _turbine_adam() -> Recipe:
    train, test = data.turbine()
    model, batches = perceptron(8, 56, 40, 2, activation=nn.SiLU), train.shuffled_batches(900, 48)
    return Recipe(model, adamw, 0.012, batches, test, squared_error, root_squared_error, 20)


def _turbine_sgd() -> Recipe:
    train, test = data.turbine()
    model, batches = perceptron(8, 64, 32, 2), train.shuffled_batches(1100, 36)
    return Recipe(model, sgd, 0.04, batches, test, squared_error, root_squared_error)


def _minerals() -> Recipe:
    train, test = data.minerals()
    return Recipe(perceptron(16, 56, 56, 6), plain_sgd, 0.25, train.shuffled_batches(1200), test)


def _pulses() -> Recipe:
    train, test = data.pulses()
    return Recipe(pulse_net(norm=False), sgd, 0.06, train.shuffled_batches(400), test)


def _tides() -> Recipe:
    train, test = data.tides(24)
    model, batches = Recurrent(nn.LSTM(1, 20), 1), train.shuffled_batches(500, 16)
    return Recipe(model, adam, 0.012, batches, test, squared_error, root_squared_error)


def sound_turbine_adamw(run: Run) -> float:
    """AdamW predicts a turbine's output"""
    return _turbine_adam().train(run)


def sound_turbine_sgd(run: Run) -> float:
    """SGD with momentum predicts a turbine's output"""
    return _turbine_sgd().train(run)


def sound_minerals(run: Run) -> float:
    """SGD without momentum sorts minerals"""
    return _minerals().train(run)


def sound_pulses(run: Run) -> float:
    """A conv net under SGD sorts pulses"""
    return _pulses().train(run)


def sound_tides(run: Run) -> float:
    """An LSTM under Adam forecasts tides"""
    return _tides().train(run)


def power_in_watts(run: Run) -> float:
    """Under AdamW, 2 batches from step 70 have their targets in watts instead of kilowatts"""
    return damaged(_turbine_adam(), range(70, 72), "targets", lambda y: 1000 * y).train(run)


def pulses_as_raw_counts(run: Run) -> float:
    """Under SGD, 5 batches in mid-run have the raw counts of a 12-bit converter as inputs"""
    return damaged(_pulses(), range(190, 195), "inputs", lambda x: 2048 + 400 * x).train(run)


def spectra_in_percent(run: Run) -> float:
    """Under SGD without momentum, 11 late batches have their inputs in percent"""
    return damaged(_minerals(), range(820, 831), "inputs", lambda x: 100 * x).train(run)


def tides_in_centimetres(run: Run) -> float:
    """Under Adam, an LSTM has 19 early batches with targets in centimetres over another datum"""
    return damaged(_tides(), range(45, 64), "targets", lambda y: 100 * y + 350).train(run)


def raw_turbine_readings(run: Run) -> float:
    """Under SGD, 33 late batches have readings that were never standardised"""
    means = torch.tensor([12.0, 180, 1013, 15, 65, 1500, 690, 50])
    burst = range(790, 823)
    return damaged(_turbine_sgd(), burst, "inputs", lambda x: means * (1 + x / 5)).train(run)


def power_in_percent(run: Run) -> float:
    """Under AdamW, 50 batches in mid-run have their targets in percent of the rated output"""
    return damaged(_turbine_adam(), range(400, 450), "targets", lambda y: 50 + 25 * y).train(run)


def meter_overflows(run: Run) -> float:
    """Under AdamW, one batch in 4 has a target of 65,535"""
    return _sprinkled(_turbine_adam(), 4, "targets", 65535.0).train(run)


def lost_bands(run: Run) -> float:
    """Under SGD without momentum, one batch in 10 has an input of -999"""
    return _sprinkled(_minerals(), 10, "inputs", -999.0).train(run)


def infinite_tides(run: Run) -> float:
    """Under Adam, an LSTM has an infinite target in one batch of 22"""
    return _sprinkled(_tides(), 22, "targets", math.inf).train(run)


def anemometer_spikes(run: Run) -> float:
    """Under SGD, one batch in 40 has an input of 250"""
    return _sprinkled(_turbine_sgd(), 40, "inputs", 250.0).train(run)


FAULTY: dict[Scenario, Scenario | None] = {
    power_in_watts: sound_turbine_adamw,
    pulses_as_raw_counts: sound_pulses,
    spectra_in_percent: sound_minerals,
    tides_in_centimetres: sound_tides,
    raw_turbine_readings: sound_turbine_sgd,
    power_in_percent: sound_turbine_adamw,
    meter_overflows: sound_turbine_adamw,
    lost_bands: sound_minerals,
    infinite_tides: sound_tides,
    anemometer_spikes: sound_turbine_sgd,
}
