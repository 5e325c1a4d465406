"""Healthy runs with large or rare gradients that carry the signal, or with data that changes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import adamw, plain_sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted import data, models
from benchmarks.guards.scenarios.assorted.training import adam, nesterov, root_squared_error
from benchmarks.guards.tasks import Rows, cross_entropy, perceptron, squared_error


@data.fixed
def _posts() -> tuple[Rows, Rows]:
    traits = torch.randn(24000, 6)
    is_featured = (torch.rand(24000, 1) < 0.003).float()
    log_rate = 0.5 + (traits @ torch.randn(6, 1) / 2).tanh() + 4.5 * is_featured
    return data.parts(torch.cat([traits, is_featured], dim=1), torch.poisson(log_rate.exp()), 8000)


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


def cracked_welds(run: Run) -> float:
    """One weld in 250 is cracked and weighs 250 times as much, in batches of 20"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        logits, weight = model(rows.inputs), torch.tensor(250.0)
        return functional.binary_cross_entropy_with_logits(logits, rows.targets, pos_weight=weight)

    train, test = _welds()
    batches = train.shuffled_batches(1400, 20)
    return Recipe(perceptron(8, 16, 1), adamw, 5e-3, batches, test, loss).train(run)


def pooled_orders(run: Run) -> float:
    """SGD on a loss summed over an order's rows, of which there are 2 to 600, by a power law"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return functional.cross_entropy(model(rows.inputs), rows.targets, reduction="sum")

    train, test = data.grades()
    sizes = (2 / torch.rand(1300)).clamp(max=600).long().tolist()
    batches = [train[torch.randint(len(train), (size,))] for size in sizes]
    model = perceptron(14, 48, 5, activation=nn.Tanh)
    return Recipe(model, plain_sgd, 0.012, batches, test, loss, cross_entropy).train(run)


@data.fixed
def _river() -> tuple[Rows, Rows]:
    weather = torch.randn(30000, 4)
    rain = weather[:, :1]
    level = weather[:, 1:2].tanh() / 2 + rain / 4 + 25 * (rain - 2.4).relu()
    return data.parts(weather, data.noisy(level, 0.25), 12000)


def river_floods(run: Run) -> float:
    """AdamW on a river's level, which climbs steeply in the wettest 0.8% of days"""
    train, test = _river()
    model, batches = perceptron(4, 48, 48, 1), train.shuffled_batches(1200, 24)
    return Recipe(model, adamw, 0.015, batches, test, squared_error, root_squared_error).train(run)


def longer_arm(run: Run) -> float:
    """A regressor that has converged moves for good to an arm 12 times as long, at step 550"""
    (short, _), (long, test) = data.arm(), data.arm(12)
    batches = short.shuffled_batches(550) + long.shuffled_batches(550)
    model = perceptron(3, 64, 64, 2)
    return Recipe(model, adam, 0.01, batches, test, squared_error, root_squared_error).train(run)


def replaced_camera(run: Run) -> float:
    """A conv net's images come for good from a brighter, blurred camera, at step 260 of 560"""
    (old, _), (new, test) = data.gratings(), data.gratings(blur=True)
    batches = old.shuffled_batches(260) + new.shuffled_batches(300)
    return Recipe(models.image_net(norm=True), nesterov, 0.03, batches, test).train(run)


HEALTHY: tuple[Scenario, ...] = (
    featured_posts,
    cracked_welds,
    pooled_orders,
    river_floods,
    longer_arm,
    replaced_camera,
)
