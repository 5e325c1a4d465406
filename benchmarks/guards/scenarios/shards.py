"""A stretch of odd batches. It is a bad shard if it ends, and the run's new data if it does not."""

from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks.guards import recipes, tasks
from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import adamw, plain_sgd, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron

_Change = Callable[[Rows], Rows]


def smooth_function(noise: float = 0.1) -> Recipe:
    def rows(count: int) -> Rows:
        inputs = torch.randn(count, 6)
        targets = inputs[:, :1] * inputs[:, 1:2].tanh() + inputs[:, 2:3]
        return Rows.clean(inputs, targets + noise * torch.randn(count, 1))

    batches, model = [rows(32) for _ in range(400)], perceptron(6, 32, 1)
    return Recipe(model, adamw, 0.01, batches, rows(2000), tasks.squared_error, decays=False)


def _smooth_under_sgd() -> Recipe:
    return replace(smooth_function(), optimizer=sgd, rate=0.01)


def _inpainter() -> Recipe:
    train, test = tasks.digit_halves()
    batches = train.shuffled_batches(400)
    return Recipe(perceptron(32, 64, 32), adamw, 3e-3, batches, test, tasks.squared_error)


def _classifier() -> Recipe:
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(400)
    return Recipe(perceptron(64, 48, 10), adamw, 5e-3, batches, test, decays=False)


def _linear_map() -> Recipe:
    response = torch.randn(8, 1) / 3

    def rows(count: int) -> Rows:
        inputs = torch.randn(count, 8)
        return Rows.clean(inputs, inputs @ response + 0.2 * torch.randn(count, 1))

    batches = [rows(32) for _ in range(400)]
    return Recipe(perceptron(8, 1), plain_sgd, 0.03, batches, rows(2000), tasks.squared_error)


def _targets_times(factor: float) -> _Change:
    return lambda rows: replace(rows, targets=factor * rows.targets)


def _targets_plus(offset: float) -> _Change:
    return lambda rows: replace(rows, targets=offset + rows.targets)


def _inputs_times(factor: float) -> _Change:
    return lambda rows: replace(rows, inputs=factor * rows.inputs)


def _shard(recipe: Recipe, start: int, length: int, change: _Change) -> Recipe:
    batches = list(recipe.batches)
    for step in range(start, start + length):
        batches[step] = replace(change(batches[step]), is_corrupt=~batches[step].is_corrupt)
    return replace(recipe, batches=batches)


def _for_good(recipe: Recipe, start: int, change: _Change) -> Recipe:
    batches = [*recipe.batches[:start], *map(change, recipe.batches[start:])]
    return replace(recipe, batches=batches, held_out=change(recipe.held_out))


def smooth_adam(run: Run) -> float:
    return smooth_function().train(run)


def smooth_sgd(run: Run) -> float:
    return _smooth_under_sgd().train(run)


def inpainter(run: Run) -> float:
    return _inpainter().train(run)


def small_classifier(run: Run) -> float:
    return _classifier().train(run)


def three_in_cents(run: Run) -> float:
    """Under AdamW, 3 late batches have targets 100 times too large"""
    return _shard(smooth_function(), 360, 3, _targets_times(100)).train(run)


def fifty_in_cents(run: Run) -> float:
    """The same in 50 batches, which end 50 steps before the run does"""
    return _shard(smooth_function(), 300, 50, _targets_times(100)).train(run)


def twenty_tenfold(run: Run) -> float:
    """The same with 20 batches whose targets are only 10 times too large"""
    return _shard(smooth_function(), 340, 20, _targets_times(10)).train(run)


def two_shards(run: Run) -> float:
    """The same with two shards of 30 batches, 40 steps apart"""
    first = _shard(smooth_function(), 250, 30, _targets_times(100))
    return _shard(first, 320, 30, _targets_times(100)).train(run)


def early_shard(run: Run) -> float:
    """The same with batches 12 to 36 a thousand times too large"""
    return _shard(smooth_function(), 12, 25, _targets_times(1000)).train(run)


def forty_in_kelvin(run: Run) -> float:
    """Under SGD, 40 late batches have 273 added to their targets"""
    return _shard(_smooth_under_sgd(), 330, 40, _targets_plus(273)).train(run)


def twelve_with_an_offset(run: Run) -> float:
    """The same with 8 added, in 12 batches"""
    return _shard(_smooth_under_sgd(), 360, 12, _targets_plus(8)).train(run)


def shard_in_bytes(run: Run) -> float:
    """In 35 batches of an inpainter, the targets run to 255 and not to 1"""
    return _shard(_inpainter(), 280, 35, _targets_times(255)).train(run)


def shard_of_raw_pixels(run: Run) -> float:
    """In 30 late batches of a classifier under AdamW, the pixels are 255 times too large"""
    return _shard(_classifier(), 340, 30, _inputs_times(255)).train(run)


def shard_of_wrong_labels(run: Run) -> float:
    """In 25 late batches of the same, each label is that of the next digit"""
    shift = lambda rows: replace(rows, targets=(rows.targets + 1) % 10)  # noqa: E731
    return _shard(_classifier(), 345, 25, shift).train(run)


def noisy_shard_behind_batch_norm(run: Run) -> float:
    """Under SGD with BatchNorm, 45 batches have targets 30 times too large"""
    return _shard(recipes.regression(), 250, 45, _targets_times(30)).train(run)


def thirtyfold_for_good(run: Run) -> float:
    """From step 200 of 400, AdamW's targets are 30 times as large"""
    return _for_good(smooth_function(), 200, _targets_times(30)).train(run)


def offset_for_good(run: Run) -> float:
    """From step 250 of 400, AdamW's targets have 20 added"""
    return _for_good(smooth_function(), 250, _targets_plus(20)).train(run)


def tenfold_for_good(run: Run) -> float:
    """From step 200 of 400, the targets of a linear map under SGD are 10 times as large"""
    return _for_good(_linear_map(), 200, _targets_times(10)).train(run)


def brighter_for_good(run: Run) -> float:
    """From step 250 of 400, an inpainter's inputs are 16 times as bright"""
    return _for_good(_inpainter(), 250, _inputs_times(16)).train(run)


HEALTHY = (thirtyfold_for_good, offset_for_good, tenfold_for_good, brighter_for_good)
FAULTY: dict[Scenario, Scenario | None] = {
    **dict.fromkeys((three_in_cents, fifty_in_cents, twenty_tenfold), smooth_adam),
    **dict.fromkeys((two_shards, early_shard), smooth_adam),
    **dict.fromkeys((forty_in_kelvin, twelve_with_an_offset), smooth_sgd),
    shard_in_bytes: inpainter,
    **dict.fromkeys((shard_of_raw_pixels, shard_of_wrong_labels), small_classifier),
    noisy_shard_behind_batch_norm: None,
}
