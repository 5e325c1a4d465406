"""Faulty runs, each with the same run less the fault as its twin."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.guards import tasks
from benchmarks.guards.damage import damaged
from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import adamw, evaluate, fit, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron


def _digits(norm: bool = False) -> Recipe:
    train, test = tasks.digit_classes()
    model = perceptron(64, 48, 10, norm=norm)
    batches = train.shuffled_batches(300)
    return Recipe(model, sgd, 0.1, batches, test, metric=tasks.percent_wrong, decays=False)


def _log_error(model: nn.Module, rows: Rows) -> Tensor:
    return nn.functional.mse_loss(model(rows.inputs), rows.targets.log())


def _sales() -> Recipe:
    traits = torch.randn(2500, 8)
    prices = (1 + traits[:, :1].tanh() / 2 + traits[:, 1:2] / 4 + torch.randn(2500, 1) / 20).exp()
    train, test = tasks.split(Rows.clean(traits, prices), 500)
    batches = train.shuffled_batches(300)
    return Recipe(perceptron(8, 32, 1), adamw, 0.01, batches, test, tasks.squared_error)


def steady_digits(run: Run) -> float:
    """SGD on digits at a constant rate"""
    return _digits().train(run)


def steady_digits_norm(run: Run) -> float:
    """The same through BatchNorm"""
    return _digits(norm=True).train(run)


def sales_in_dollars(run: Run) -> float:
    """AdamW on prices"""
    return _sales().train(run)


def log_sales(run: Run) -> float:
    """AdamW on the logarithms of prices"""
    return replace(_sales(), loss=_log_error).train(run)


def missed_unscale(run: Run) -> float:
    """On 2 steps of SGD the gradient keeps a loss scale of 1,024, while the loss looks normal"""
    recipe = _digits()
    step = run.guarded(recipe.model, recipe.optimizer(recipe.model, recipe.rate))
    for index, rows in enumerate(recipe.batches):
        is_scaled = index in (110, 220)
        loss = recipe.loss(recipe.model, rows)
        recipe.model.zero_grad()
        (loss * (1024 if is_scaled else 1)).backward()
        step.after_backward(loss, is_corrupt=is_scaled)
    return evaluate(recipe.model, recipe.held_out, tasks.percent_wrong)


def schedule_glitch(run: Run) -> float:
    """A scheduler restored wrongly makes SGD's rate 200 times too high for 5 steps"""
    recipe = _digits()

    def schedule(step: int) -> float:
        return 200 if 180 <= step < 185 else 1

    optimizer = recipe.optimizer(recipe.model, recipe.rate)
    fit(run, recipe.model, optimizer, recipe.batches, schedule=schedule)
    return evaluate(recipe.model, recipe.held_out, tasks.percent_wrong)


def shifted_labels(run: Run) -> float:
    """The labels of 8 batches near the end are off by one class"""
    return damaged(_digits(), range(284, 292), "targets", lambda t: (t + 1) % 10).train(run)


def sensor_outage(run: Run) -> float:
    """For 10 late batches one input reads -999, through BatchNorm"""

    def blank(inputs: Tensor) -> Tensor:
        return inputs.index_fill(1, torch.tensor([20]), -999)

    return damaged(_digits(norm=True), range(265, 275), "inputs", blank).train(run)


def sales_in_cents(run: Run) -> float:
    """Under AdamW, a shard of 6 batches has its prices in cents"""
    return damaged(_sales(), range(200, 206), "targets", lambda t: 100 * t).train(run)


def free_sample(run: Run) -> float:
    """Every 70th batch has a price of zero, whose logarithm makes the loss infinite"""

    def give_away(prices: Tensor) -> Tensor:
        return prices.index_fill(0, torch.tensor([0]), 0)

    recipe = replace(_sales(), loss=_log_error)
    return damaged(recipe, range(45, 300, 70), "targets", give_away).train(run)


FAULTY: dict[Scenario, Scenario | None] = {
    missed_unscale: steady_digits,
    schedule_glitch: steady_digits,
    shifted_labels: steady_digits,
    sensor_outage: steady_digits_norm,
    sales_in_cents: sales_in_dollars,
    free_sample: log_sales,
}
