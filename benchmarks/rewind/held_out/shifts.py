"""Healthy supervised runs whose loss rises, changes sign or has an unusual scale."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted import data
from benchmarks.guards.scenarios.assorted.training import adam, gaussian_loss, perplexity, using
from benchmarks.guards.tasks import Rows, cross_entropy, perceptron, squared_error
from benchmarks.rewind.held_out import recipes
from benchmarks.rewind.mishaps import struck


def likelihood_through_zero(run: Run) -> float:
    """A Gaussian loss falls below zero, and goes back to about zero with a noisier sensor."""
    (fine, _), (coarse, test) = data.arm(jitter=0.03), data.arm(jitter=0.24)
    batches = fine.shuffled_batches(900, 64) + coarse.shuffled_batches(500, 64)
    model = perceptron(3, 64, 64, 4, activation=nn.Tanh)
    metric = perplexity(gaussian_loss)
    return Recipe(model, adam, 4e-3, batches, test, gaussian_loss, metric, warm_up=40).train(run)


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


def millionfold_loss(run: Run) -> float:
    """A classifier's loss is scaled by 1e6, and its batches shrink from 64 to 8 at step 600."""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return 1e6 * cross_entropy(model, rows)

    train, _ = data.spirals()
    batches = train.shuffled_batches(600, 64) + train.shuffled_batches(700, 8)
    return replace(recipes.spirals(), batches=batches, loss=loss, metric=cross_entropy).train(run)


def pruned_at_once(run: Run) -> float:
    """The smallest 80% of a regressor's inner weights are pruned for good, at step 700 of 1400."""
    recipe, steps = recipes.arm(), itertools.count()
    masks: list[tuple[Tensor, Tensor]] = []

    def score(model: nn.Module, rows: Rows) -> Tensor:
        if next(steps) == 700:
            inner = map(model.get_parameter, ("2.weight", "4.weight"))
            masks.extend((weight, weight.abs() > weight.abs().quantile(0.8)) for weight in inner)
        with torch.no_grad():
            for weight, mask in masks:
                weight.mul_(mask)
        return squared_error(model, rows)

    return replace(recipe, loss=score).train(run)


def new_head_new_labels(run: Run) -> float:
    """A conv net learns three coarse classes, and at step 350 gets a new head for six fine ones."""

    def new_head(model: nn.Module, optimizer: Optimizer) -> None:
        head = model.get_submodule("6")
        assert isinstance(head, nn.Linear)
        head.reset_parameters()

    recipe = recipes.gratings()
    coarse = [replace(rows, targets=rows.targets // 2) for rows in recipe.batches[:350]]
    recipe = replace(recipe, batches=coarse + recipe.batches[350:])
    return struck(350, new_head)(recipe).train(run)


def from_echoes_to_chains(run: Run) -> float:
    """A transformer moves for good to a language that is harder to predict, at step 200 of 440."""
    recipe = recipes.pre_norm(warm_up=20)
    train, test = data.chain_text()
    batches = recipe.batches[:200] + train.shuffled_batches(240, 10)
    return replace(recipe, rate=0.01, batches=batches, held_out=test).train(run)


def forecast_further_ahead(run: Run) -> float:
    """An LSTM's horizon moves from 0 to 2 and then to 5 moments ahead, where less can be known."""

    def ahead(rows: Rows, moments: int) -> Rows:
        length = rows.inputs.shape[1] - moments
        return replace(rows, inputs=rows.inputs[:, :length], targets=rows.targets[:, moments:])

    recipe = recipes.spring()
    horizons = [0] * 300 + [2] * 200 + [5] * 250
    batches = list(itertools.starmap(ahead, zip(recipe.batches, horizons, strict=True)))
    return replace(recipe, batches=batches, held_out=ahead(recipe.held_out, 5)).train(run)


SHIFTS: tuple[Scenario, ...] = (
    likelihood_through_zero,
    millionth_loss,
    millionfold_loss,
    pruned_at_once,
    new_head_new_labels,
    from_echoes_to_chains,
    forecast_further_ahead,
)
