"""Runs in which corrupt values keep coming, as a sentinel for a missing one does."""

from dataclasses import replace

import torch

from benchmarks.guards import recipes
from benchmarks.guards.case import case
from benchmarks.guards.damage import at_random, damaged, one_reads, sprinkled
from benchmarks.guards.faulty import bases, twins
from benchmarks.guards.harness import Run
from benchmarks.guards.healthy import everyday
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows


@case(twin=everyday.regression)
def sentinel_targets(run: Run) -> float:
    """1% of targets are 999, which touches a quarter of the batches"""
    return recipes.regression(999, 13).train(run)


def _with_sentinels(recipe: Recipe, share: float, value: float, field: str = "targets") -> Recipe:
    def spoil(rows: Rows) -> Rows:
        values, is_corrupt = getattr(rows, field).clone(), torch.rand(len(rows)) < share
        values[is_corrupt, 0] = value
        return replace(rows, is_corrupt=is_corrupt, **{field: values})

    return replace(recipe, batches=list(map(spoil, recipe.batches)))


@case(twin=twins.smooth_adam)
def dense_sentinels_adam(run: Run) -> float:
    """Under AdamW, 1.5% of the targets are -9,999, which touches 38% of the batches"""
    return _with_sentinels(recipes.smooth_function(), 0.015, -9999).train(run)


@case(twin=twins.smooth_sgd)
def denser_sentinels_sgd(run: Run) -> float:
    """Under SGD, 2.5% of the targets are 999, which touches 55% of the batches"""
    return _with_sentinels(bases.smooth_under_sgd(), 0.025, 999).train(run)


@case()
def mild_sentinels(run: Run) -> float:
    """Under AdamW, 1% of the targets are 99, and the others have no noise"""
    return _with_sentinels(recipes.smooth_function(noise=0), 0.01, 99).train(run)


@case(twin=twins.smooth_adam)
def missing_readings(run: Run) -> float:
    """Under AdamW, 1% of the rows have -999 for one input"""
    return _with_sentinels(recipes.smooth_function(), 0.01, -999, "inputs").train(run)


@case(twin=twins.clean_kiln)
def missing_temperatures(run: Run) -> float:
    """Under AdamW, 30% of the batches have a target of -9999"""
    return at_random(bases.kiln(), 0.3, "targets", one_reads(-9999.0)).train(run)


@case(twin=twins.clean_grades)
def saturated_gauge(run: Run) -> float:
    """Under SGD, every 17th batch has an input of 32,767"""
    return damaged(bases.grades(), range(11, 900, 17), "inputs", one_reads(32767.0)).train(run)


@case(twin=twins.clean_spring)
def loose_amplifier(run: Run) -> float:
    """An LSTM's targets have 100 times the gain for 4 batches in every 45"""
    steps = [step for step in range(450) if step % 45 in range(30, 34)]
    return damaged(bases.spring(), steps, "targets", lambda place: 100 * place).train(run)


@case(twin=twins.clean_gratings)
def hot_pixels(run: Run) -> float:
    """A conv net under SGD sees a pixel of 4,095 in 8% of the batches"""
    return at_random(bases.gratings(), 0.08, "inputs", one_reads(4095.0)).train(run)


@case(twin=twins.sound_turbine_adamw, is_held_out=True)
def meter_overflows(run: Run) -> float:
    """Under AdamW, one batch in 4 has a target of 65,535"""
    return sprinkled(bases.turbine_adam(), 4, "targets", 65535.0).train(run)


@case(twin=twins.sound_minerals, is_held_out=True)
def lost_bands(run: Run) -> float:
    """Under SGD without momentum, one batch in 10 has an input of -999"""
    return sprinkled(bases.minerals(), 10, "inputs", -999.0).train(run)


@case(twin=twins.sound_turbine_sgd, is_held_out=True)
def anemometer_spikes(run: Run) -> float:
    """Under SGD, one batch in 40 has an input of 250"""
    return sprinkled(bases.turbine_sgd(), 40, "inputs", 250.0).train(run)
