"""Runs in which some batches give a NaN or an infinity."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.guards import recipes
from benchmarks.guards.case import case
from benchmarks.guards.damage import at_random, damaged, one_reads, sprinkled
from benchmarks.guards.faulty import bases, twins
from benchmarks.guards.harness import Run
from benchmarks.guards.healthy import everyday
from benchmarks.guards.training import log_error


@case(twin=everyday.batch_norm)
def nan_pixel(run: Run) -> float:
    """A NaN pixel in 3 rows, through BatchNorm"""
    return recipes.batch_norm(math.nan, 3).train(run)


@case(twin=twins.distinct_rows)
def nan_gradient(run: Run) -> float:
    """A finite loss with a NaN gradient, from the root of a zero distance"""
    return bases.distance_penalty(repeats_at=(90, 210, 330)).train(run)


@case(twin=twins.log_sales)
def free_sample(run: Run) -> float:
    """Every 70th batch has a price of zero, whose logarithm makes the loss infinite"""

    def give_away(prices: Tensor) -> Tensor:
        return prices.index_fill(0, torch.tensor([0]), 0)

    recipe = replace(bases.sales(), loss=log_error)
    return damaged(recipe, range(45, 300, 70), "targets", give_away).train(run)


@case(twin=twins.clean_spring)
def dropped_readings(run: Run) -> float:
    """An LSTM has a NaN among its inputs in 12% of the batches"""
    return at_random(bases.spring(), 0.12, "inputs", one_reads(math.nan)).train(run)


@case(twin=twins.sound_tides, is_held_out=True)
def infinite_tides(run: Run) -> float:
    """Under Adam, an LSTM has an infinite target in one batch of 22"""
    return sprinkled(bases.tides(), 22, "targets", math.inf).train(run)
