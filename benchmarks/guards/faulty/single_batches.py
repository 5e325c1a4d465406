"""Runs in which one batch, or a few that are far apart, has vast values."""

from dataclasses import replace

from benchmarks.guards import recipes, tasks
from benchmarks.guards.case import case
from benchmarks.guards.damage import inputs_times, shard, targets_times
from benchmarks.guards.faulty import bases, twins
from benchmarks.guards.harness import Run
from benchmarks.guards.healthy import everyday
from benchmarks.guards.loops import adamw, evaluate


@case(twin=everyday.batch_norm)
def huge_pixel(run: Run) -> float:
    """A pixel of 1e6 in 3 rows, through BatchNorm"""
    return recipes.batch_norm(1e6, 3).train(run)


@case(twin=everyday.regression)
def huge_target(run: Run) -> float:
    """A target of 1e4 in 3 rows"""
    return recipes.regression(1e4, 3).train(run)


@case(twin=twins.adam_regression)
def corrupt_first_batch(run: Run) -> float:
    """The same under AdamW, starting with a corrupt batch"""
    base = recipes.regression(1e4, 3)
    first = next(rows for rows in base.batches if rows.is_corrupt.any())
    return replace(base, optimizer=adamw, rate=5e-3, batches=[first, *base.batches[1:]]).train(run)


@case(twin=twins.plain_regression)
def late_batch_adam(run: Run) -> float:
    """Under AdamW, the targets of batch 250 of 400 are 10,000 times too large"""
    return shard(bases.plain_regression(), range(250, 251), targets_times(1e4)).train(run)


@case(twin=everyday.regression)
def late_batch_sgd(run: Run) -> float:
    """Under SGD, the targets of batch 250 of 400 are 1,000 times too large"""
    return shard(recipes.regression(), range(250, 251), targets_times(1e3)).train(run)


@case(twin=twins.plain_regression)
def huge_input(run: Run) -> float:
    """With no BatchNorm, the inputs of every 100th batch are 10,000 times too large"""
    return shard(bases.plain_regression(), range(50, 400, 100), inputs_times(1e4)).train(run)


@case(twin=twins.scaled_pixels)
def huge_first_input(run: Run) -> float:
    """Under SGD with no BatchNorm, the inputs of the first batch are a million times too large"""
    return shard(bases.deep_classifier(brightness=1), range(1), inputs_times(1e6)).train(run)


@case(twin=everyday.batch_norm)
def huge_first_input_norm(run: Run) -> float:
    """The first batch's inputs are 1e12 times too large, and linger in BatchNorm's statistics"""
    return shard(recipes.batch_norm(), range(1), inputs_times(1e12)).train(run)


@case(twin=twins.steady_digits)
def missed_unscale(run: Run) -> float:
    """On 2 steps of SGD the gradient keeps a loss scale of 1,024, while the loss looks normal"""
    recipe = bases.digits()
    step = run.guarded(recipe.model, recipe.optimizer(recipe.model, recipe.rate))
    for index, rows in enumerate(recipe.batches):
        is_scaled = index in (110, 220)
        loss = recipe.loss(recipe.model, rows)
        recipe.model.zero_grad()
        (loss * (1024 if is_scaled else 1)).backward()
        step.after_backward(loss, is_corrupt=is_scaled)
    return evaluate(recipe.model, recipe.held_out, tasks.percent_wrong)
