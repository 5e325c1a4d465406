"""Healthy runs whose largest gradients come from rare tasks or classes, and are needed."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import data, recipes, tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, cosine, evaluate, fit, plain_sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron
from benchmarks.guards.training import adam


@case()
def frequent_second_task(run: Run) -> float:
    """Every third batch is a second task, marked by an input, with targets 50 times as large"""

    def as_task(rows: Rows, is_second: bool) -> Rows:
        inputs = rows.inputs.index_fill(1, torch.tensor([5]), 3.0 * is_second)
        return replace(rows, inputs=inputs, targets=rows.targets * (50 if is_second else 1))

    base = recipes.smooth_function()
    batches = [as_task(rows, step % 3 == 2) for step, rows in enumerate(base.batches)]
    return replace(base, batches=batches, held_out=as_task(base.held_out, True)).train(run)


@case()
def rare_task(run: Run) -> float:
    """Every tenth batch is a second task with targets 100 times larger"""

    def as_task(rows: Rows, task: int) -> Rows:
        targets = torch.full((len(rows), 2), math.nan)
        targets[:, task] = rows.targets[:, 0] / 9 * 100**task
        return replace(rows, targets=targets)

    def known_targets(model: nn.Module, rows: Rows) -> Tensor:
        known = rows.targets.isfinite()
        return (model(rows.inputs)[known] - rows.targets[known]).square().mean()

    train, test = tasks.digit_values()
    batches = [as_task(b, int(n % 10 == 9)) for n, b in enumerate(train.shuffled_batches(600))]
    model = perceptron(64, 64, 64, 2)
    recipe = Recipe(model, adamw, 5e-3, batches, as_task(test, 1), known_targets, decays=False)
    return recipe.train(run)


@case()
def weighted_rare_class(run: Run) -> float:
    """1 row in 300 is a fraud, weighted 300-fold to balance the classes"""

    def payments(count: int, share: float) -> Rows:
        is_fraud = torch.bernoulli(torch.full((count, 1), share))
        return Rows.clean(torch.randn(count, 4) + 0.8 * is_fraud, is_fraud)

    def log_loss(model: nn.Module, rows: Rows, weight: float = 300.0) -> Tensor:
        return functional.binary_cross_entropy_with_logits(
            model(rows.inputs), rows.targets, pos_weight=torch.tensor(weight)
        )

    model, batches = perceptron(4, 16, 1), payments(700 * 16, 1 / 300).shuffled_batches(700, 16)
    fit(run, model, adamw(model, 5e-3), batches, log_loss, cosine(700))
    return evaluate(model, payments(4000, 0.5), lambda model, rows: log_loss(model, rows, 1.0))


@case()
def rare_source(run: Run) -> float:
    """Under SGD, 1 batch in 60 holds the other half of the classes, weighted 30-fold"""
    train, test = tasks.digit_classes()
    common = train[train.targets < 5].shuffled_batches(660)
    rare = train[train.targets >= 5].shuffled_batches(660)
    model = nn.Linear(64, 10)
    step = run.guarded(model, plain_sgd(model, 0.03))
    for index in range(660):
        rows, weight = (rare[index], 30) if index % 60 == 40 else (common[index], 1)
        step(weight * tasks.cross_entropy(model, rows))
    return evaluate(model, test)


@case()
def rare_surges(run: Run) -> float:
    """Poisson regression under SGD, where 1 day in 100 is a holiday with 50 times the demand"""

    def days(count: int, share: float) -> Rows:
        weather, is_holiday = torch.randn(count, 2), torch.bernoulli(torch.full((count, 1), share))
        demand = torch.poisson((0.5 * weather[:, :1]).exp() * 50**is_holiday)
        return Rows.clean(torch.cat([weather, is_holiday], dim=1), demand)

    def deviance(model: nn.Module, rows: Rows) -> Tensor:
        log_rate, counts = model(rows.inputs), rows.targets
        return 2 * (counts.xlogy(counts) - counts * log_rate - counts + log_rate.exp()).mean()

    model, batches = nn.Linear(3, 1), days(900 * 4, 0.01).shuffled_batches(900, size=4)
    fit(run, model, plain_sgd(model, 0.01), batches, deviance, cosine(900))
    return evaluate(model, days(10_000, 0.01), deviance)


@data.fixed
def _posts() -> tuple[Rows, Rows]:
    traits = torch.randn(24000, 6)
    is_featured = (torch.rand(24000, 1) < 0.003).float()
    log_rate = 0.5 + (traits @ torch.randn(6, 1) / 2).tanh() + 4.5 * is_featured
    return data.parts(torch.cat([traits, is_featured], dim=1), torch.poisson(log_rate.exp()), 8000)


@case()
def featured_posts(run: Run) -> float:
    """Poisson regression in which 0.3% of posts are featured, and get 90 times the views"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return functional.poisson_nll_loss(model(rows.inputs), rows.targets, full=True)

    train, test = _posts()
    model = perceptron(7, 32, 1, activation=nn.Tanh)
    return Recipe(model, adam, 0.02, train.shuffled_batches(1200), test, loss).train(run)


@data.fixed
def _welds() -> tuple[Rows, Rows]:
    is_cracked = (torch.rand(80000, 1) < 0.004).float()
    return data.parts(torch.randn(80000, 8) + 0.9 * is_cracked, is_cracked, 50000)


@case()
def cracked_welds(run: Run) -> float:
    """One weld in 250 is cracked and weighs 250 times as much, in batches of 20"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        logits, weight = model(rows.inputs), torch.tensor(250.0)
        return functional.binary_cross_entropy_with_logits(logits, rows.targets, pos_weight=weight)

    train, test = _welds()
    batches = train.shuffled_batches(1400, 20)
    return Recipe(perceptron(8, 16, 1), adamw, 5e-3, batches, test, loss).train(run)
