"""Runs with a stretch of bad batches, which ends."""

import torch
from torch import Tensor

from benchmarks.guards import recipes
from benchmarks.guards.case import case
from benchmarks.guards.damage import (
    damaged,
    inputs_times,
    next_digit,
    shard,
    targets_plus,
    targets_times,
)
from benchmarks.guards.faulty import bases, twins
from benchmarks.guards.harness import Run
from benchmarks.guards.tasks import Rows


@case(twin=twins.scaled_pixels)
def garbage_burst(run: Run) -> float:
    """A damaged shard gives 15 batches in a row of random bytes"""
    base = bases.deep_classifier(brightness=1)
    for step in range(200, 215):
        inputs, labels = torch.randint(256, (32, 64)).float(), torch.randint(10, (32,))
        base.batches[step] = Rows(inputs, labels, torch.ones(32, dtype=torch.bool))
    return base.train(run)


@case(twin=twins.steady_digits)
def shifted_labels(run: Run) -> float:
    """The labels of 8 batches near the end are off by one class"""
    return damaged(bases.digits(), range(284, 292), "targets", lambda t: (t + 1) % 10).train(run)


@case(twin=twins.steady_digits_norm)
def sensor_outage(run: Run) -> float:
    """For 10 late batches one input reads -999, through BatchNorm"""

    def blank(inputs: Tensor) -> Tensor:
        return inputs.index_fill(1, torch.tensor([20]), -999)

    return damaged(bases.digits(norm=True), range(265, 275), "inputs", blank).train(run)


@case(twin=twins.sales_in_dollars)
def sales_in_cents(run: Run) -> float:
    """Under AdamW, a shard of 6 batches has its prices in cents"""
    return damaged(bases.sales(), range(200, 206), "targets", lambda t: 100 * t).train(run)


@case(twin=twins.smooth_adam)
def three_in_cents(run: Run) -> float:
    """Under AdamW, 3 late batches have targets 100 times too large"""
    return shard(recipes.smooth_function(), range(360, 363), targets_times(100)).train(run)


@case(twin=twins.smooth_adam)
def fifty_in_cents(run: Run) -> float:
    """The same in 50 batches, which end 50 steps before the run does"""
    return shard(recipes.smooth_function(), range(300, 350), targets_times(100)).train(run)


@case(twin=twins.smooth_adam)
def twenty_tenfold(run: Run) -> float:
    """The same with 20 batches whose targets are only 10 times too large"""
    return shard(recipes.smooth_function(), range(340, 360), targets_times(10)).train(run)


@case(twin=twins.smooth_adam)
def two_shards(run: Run) -> float:
    """The same with two shards of 30 batches, 40 steps apart"""
    first = shard(recipes.smooth_function(), range(250, 280), targets_times(100))
    return shard(first, range(320, 350), targets_times(100)).train(run)


@case(twin=twins.smooth_adam)
def early_shard(run: Run) -> float:
    """The same with batches 12 to 36 a thousand times too large"""
    return shard(recipes.smooth_function(), range(12, 37), targets_times(1000)).train(run)


@case(twin=twins.smooth_sgd)
def forty_in_kelvin(run: Run) -> float:
    """Under SGD, 40 late batches have 273 added to their targets"""
    return shard(bases.smooth_under_sgd(), range(330, 370), targets_plus(273)).train(run)


@case(twin=twins.smooth_sgd)
def twelve_with_an_offset(run: Run) -> float:
    """The same with 8 added, in 12 batches"""
    return shard(bases.smooth_under_sgd(), range(360, 372), targets_plus(8)).train(run)


@case(twin=twins.inpainter)
def shard_in_bytes(run: Run) -> float:
    """In 35 batches of an inpainter, the targets run to 255 and not to 1"""
    return shard(recipes.inpainter(), range(280, 315), targets_times(255)).train(run)


@case(twin=twins.small_classifier)
def shard_of_raw_pixels(run: Run) -> float:
    """In 30 late batches of a classifier under AdamW, the pixels are 255 times too large"""
    return shard(bases.classifier(), range(340, 370), inputs_times(255)).train(run)


@case(twin=twins.small_classifier)
def shard_of_wrong_labels(run: Run) -> float:
    """In 25 late batches of the same, each label is that of the next digit"""
    return shard(bases.classifier(), range(345, 370), next_digit).train(run)


@case()
def noisy_shard_behind_batch_norm(run: Run) -> float:
    """Under SGD with BatchNorm, 45 batches have targets 30 times too large"""
    return shard(recipes.regression(), range(250, 295), targets_times(30)).train(run)


@case(twin=twins.clean_arm)
def tip_in_millimetres(run: Run) -> float:
    """Under Adam, 12 batches from step 18 have their targets in millimetres"""
    return damaged(bases.arm(), range(18, 30), "targets", lambda tip: 1000 * tip).train(run)


@case(twin=twins.clean_gratings)
def images_as_bytes(run: Run) -> float:
    """Under SGD, 2 batches in mid-run have pixels from 0 to 255"""

    def as_bytes(images: Tensor) -> Tensor:
        return (128 + 50 * images).clamp(0, 255).round()

    return damaged(bases.gratings(), range(230, 232), "inputs", as_bytes).train(run)


@case(twin=twins.clean_kiln)
def kiln_in_kelvin(run: Run) -> float:
    """Under AdamW, 24 late batches have 273 added to their targets"""
    return damaged(bases.kiln(), range(570, 594), "targets", lambda heat: heat + 273.15).train(run)


@case(twin=twins.clean_grades)
def unscaled_table(run: Run) -> float:
    """Under SGD, 50 batches in mid-run have columns that were never standardised"""
    units = torch.logspace(0, 2.5, 14)
    return damaged(bases.grades(), range(380, 430), "inputs", lambda x: (x + 3) * units).train(run)


@case(twin=twins.clean_arm)
def joints_in_degrees(run: Run) -> float:
    """Under Adam, 7 batches at two thirds of the run have their angles in degrees"""
    return damaged(bases.arm(), range(530, 537), "inputs", torch.rad2deg).train(run)


@case(twin=twins.sound_turbine_adamw, is_held_out=True)
def power_in_watts(run: Run) -> float:
    """Under AdamW, 2 batches from step 70 have their targets in watts instead of kilowatts"""
    return damaged(bases.turbine_adam(), range(70, 72), "targets", lambda y: 1000 * y).train(run)


@case(twin=twins.sound_pulses, is_held_out=True)
def pulses_as_raw_counts(run: Run) -> float:
    """Under SGD, 5 batches in mid-run have the raw counts of a 12-bit converter as inputs"""
    return damaged(bases.pulses(), range(190, 195), "inputs", lambda x: 2048 + 400 * x).train(run)


@case(twin=twins.sound_minerals, is_held_out=True)
def spectra_in_percent(run: Run) -> float:
    """Under SGD without momentum, 11 late batches have their inputs in percent"""
    return damaged(bases.minerals(), range(820, 831), "inputs", lambda x: 100 * x).train(run)


@case(twin=twins.sound_tides, is_held_out=True)
def tides_in_centimetres(run: Run) -> float:
    """Under Adam, an LSTM has 19 early batches with targets in centimetres over another datum"""
    return damaged(bases.tides(), range(45, 64), "targets", lambda y: 100 * y + 350).train(run)


@case(twin=twins.sound_turbine_sgd, is_held_out=True)
def raw_turbine_readings(run: Run) -> float:
    """Under SGD, 33 late batches have readings that were never standardised"""
    means = torch.tensor([12.0, 180, 1013, 15, 65, 1500, 690, 50])
    burst = range(790, 823)
    return damaged(bases.turbine_sgd(), burst, "inputs", lambda x: means * (1 + x / 5)).train(run)


@case(twin=twins.sound_turbine_adamw, is_held_out=True)
def power_in_percent(run: Run) -> float:
    """Under AdamW, 50 batches in mid-run have their targets in percent of the rated output"""
    return damaged(bases.turbine_adam(), range(400, 450), "targets", lambda y: 50 + 25 * y).train(
        run
    )
