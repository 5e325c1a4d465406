"""Sound runs whose loss changes its meaning, or has an unusual scale."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import data, models, tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, cross_entropy, squared_error
from benchmarks.guards.training import using
from benchmarks.rewind import recipes


@case()
def supervised_code(run: Run) -> float:
    """An autoencoder's code must also name the digit from step 400, by a much larger loss term."""
    train, test = tasks.digit_classes()
    steps = itertools.count()

    def both_terms(model: nn.Module, rows: Rows, weight: float = 1) -> Tensor:
        code = model[0](rows.inputs)
        naming = functional.cross_entropy(code[:, :10], rows.targets, label_smoothing=0.1)
        return functional.mse_loss(model[1](code), rows.inputs) + weight * naming

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return both_terms(model, rows, weight=float(next(steps) >= 400))

    batches = train.shuffled_batches(800)
    return Recipe(models.autoencoder(), adamw, 5e-3, batches, test, loss, both_terms).train(run)


@case()
def pretrain_then_classify(run: Run) -> float:
    """A SwiGLU net learns to reconstruct its inputs for 230 steps, and then to classify them."""
    steps = itertools.count()

    def naming(model: nn.Module, rows: Rows) -> Tensor:
        return functional.cross_entropy(model(rows.inputs)[:, 16:], rows.targets)

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        if next(steps) < 230:
            return functional.mse_loss(model(rows.inputs)[:, :16], rows.inputs)
        return naming(model, rows)

    model = models.gated_mlp(16, 16 + 8)
    return replace(recipes.clusters(), model=model, loss=loss, metric=naming).train(run)


@case(is_held_out=True)
def millionth_loss(run: Run) -> float:
    """A regressor's loss is scaled by 1e-6, and its rate restarts every 400 steps."""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return 1e-6 * squared_error(model, rows)

    recipe = replace(
        recipes.kiln(),
        optimizer=using(torch.optim.Adam, eps=1e-14, fused=True),
        rate=0.025,
        decays=False,
        rate_factor=lambda step: 1 - step % 400 / 400,
    )
    return replace(recipe, loss=loss, metric=squared_error).train(run)


@case(is_held_out=True)
def millionfold_loss(run: Run) -> float:
    """A classifier's loss is scaled by 1e6, and its batches shrink from 64 to 8 at step 600."""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return 1e6 * cross_entropy(model, rows)

    train, _ = data.spirals()
    batches = train.shuffled_batches(600, 64) + train.shuffled_batches(700, 8)
    return replace(recipes.spirals(), batches=batches, loss=loss, metric=cross_entropy).train(run)
