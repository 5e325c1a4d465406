"""Healthy runs in which rare, large targets or batches carry the signal."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import data, tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, plain_sgd, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, cross_entropy, perceptron, squared_error
from benchmarks.guards.training import adam, root_squared_error


def _claims(chance: float, size: float, premium: float = 0) -> Recipe:
    def expected(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return premium * features[:, 1:2].exp(), 2 * chance * torch.sigmoid(3 * features[:, :1])

    features, held_out = torch.randn(600 * 32, 3), torch.randn(1000, 3)
    (costs, chances), (usual, rare) = expected(features), expected(held_out)
    batches = Rows.clean(features, costs + size * torch.bernoulli(chances)).shuffled_batches(600)
    test = Rows.clean(held_out, usual + size * rare)
    return Recipe(perceptron(3, 16, 1), adamw, 0.01, batches, test, tasks.squared_error)


@case()
def frequent_claims(run: Run) -> float:
    """1 policy in 100 claims 300 and the others nothing, which touches 27% of the batches"""
    return _claims(0.01, 300).train(run)


@case()
def frequent_claims_sgd(run: Run) -> float:
    """Under SGD, 1 policy in 50 claims 100"""
    return replace(_claims(0.02, 100), optimizer=sgd, rate=1e-3).train(run)


@case()
def claims_beside_costs(run: Run) -> float:
    """Every policy has a small cost, and 1 in 300 also claims 500"""
    return _claims(1 / 300, 500, premium=0.5).train(run)


@case()
def frequent_claims_beside_costs(run: Run) -> float:
    """The same with 1 policy in 100, which no rule can tell from sentinels"""
    return _claims(0.01, 500, premium=0.5).train(run)


@case()
def heavy_tailed_claims(run: Run) -> float:
    """1 policy in 200 has a log-normal claim, and the model must predict the expected cost"""

    def chance(features: Tensor) -> Tensor:
        return 0.01 * torch.sigmoid(3 * features[:, :1])

    features, held_out = torch.randn(700 * 32, 3), torch.randn(1000, 3)
    sizes = 200 * (torch.randn(len(features), 1) - 0.5).exp()  # with a mean of 200
    batches = Rows.clean(features, torch.bernoulli(chance(features)) * sizes).shuffled_batches(700)
    test = Rows.clean(held_out, 200 * chance(held_out))
    return Recipe(perceptron(3, 16, 1), adamw, 5e-3, batches, test, tasks.squared_error).train(run)


@case()
def crash_risk(run: Run) -> float:
    """AdamW sizes a trade that gains a little most days, and loses 150 times that 1 day in 400"""
    model = perceptron(4, 1)
    step = run.guarded(model, adamw(model, 0.04))

    def cost(signals: Tensor, crashes: Tensor | float) -> Tensor:
        position = model(signals).sigmoid()
        # Only the days with a positive first signal can crash, 1 in 200 of them.
        gain = position * (1 - 150 * crashes * signals[:, :1].gt(0))
        return 0.02 * gain.square() - gain

    for _ in range(320):
        step(cost(torch.randn(32, 4), torch.rand(32, 1).lt(1 / 200).float()).mean())
    with torch.no_grad():
        signals = torch.randn(2000, 4)
        return 1 + torch.lerp(cost(signals, 0), cost(signals, 1), 1 / 200).mean().item()


@case()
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


@case()
def river_floods(run: Run) -> float:
    """AdamW on a river's level, which climbs steeply in the wettest 0.8% of days"""
    train, test = _river()
    model, batches = perceptron(4, 48, 48, 1), train.shuffled_batches(1200, 24)
    return Recipe(model, adamw, 0.015, batches, test, squared_error, root_squared_error).train(run)


@case(is_held_out=True)
def fleet_claims(run: Run) -> float:
    """Adam predicts claims, of which one in a hundred is rightly 25 times as large"""
    train, test = data.claims()
    model, batches = perceptron(7, 48, 48, 1), train.shuffled_batches(1400, 24)
    return Recipe(model, adam, 8e-3, batches, test, squared_error, root_squared_error).train(run)


@case(is_held_out=True)
def long_tailed_visits(run: Run) -> float:
    """Poisson regression under SGD, on counts that are mostly below 5 and at times in hundreds"""

    def deviance(model: nn.Module, rows: Rows) -> Tensor:
        counts = rows.targets
        least = (counts - torch.xlogy(counts, counts)).mean()
        return functional.poisson_nll_loss(model(rows.inputs), counts) - least

    train, test = data.visits()
    model, batches = perceptron(5, 40, 1, activation=nn.Tanh), train.shuffled_batches(1400, 64)
    return Recipe(model, sgd, 4e-3, batches, test, deviance, warm_up=50).train(run)
