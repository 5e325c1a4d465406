"""A few rows in a hundred are far from the rest. They are corrupt, or they are the task."""

from dataclasses import replace

import torch

from benchmarks.guards import tasks
from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import adamw, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios import shards
from benchmarks.guards.tasks import Rows, perceptron


def _with_sentinels(recipe: Recipe, share: float, value: float, field: str = "targets") -> Recipe:
    def spoil(rows: Rows) -> Rows:
        values, is_corrupt = getattr(rows, field).clone(), torch.rand(len(rows)) < share
        values[is_corrupt, 0] = value
        return replace(rows, is_corrupt=is_corrupt, **{field: values})

    return replace(recipe, batches=list(map(spoil, recipe.batches)))


def dense_sentinels_adam(run: Run) -> float:
    """Under AdamW, 1.5% of the targets are -9,999, which touches 38% of the batches"""
    return _with_sentinels(shards.smooth_function(), 0.015, -9999).train(run)


def denser_sentinels_sgd(run: Run) -> float:
    """Under SGD, 2.5% of the targets are 999, which touches 55% of the batches"""
    recipe = replace(shards.smooth_function(), optimizer=sgd, rate=0.01)
    return _with_sentinels(recipe, 0.025, 999).train(run)


def mild_sentinels(run: Run) -> float:
    """Under AdamW, 1% of the targets are 99, and the others have no noise"""
    return _with_sentinels(shards.smooth_function(noise=0), 0.01, 99).train(run)


def missing_readings(run: Run) -> float:
    """Under AdamW, 1% of the rows have -999 for one input"""
    return _with_sentinels(shards.smooth_function(), 0.01, -999, "inputs").train(run)


def _claims(chance: float, size: float, premium: float = 0) -> Recipe:
    def expected(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return premium * features[:, 1:2].exp(), 2 * chance * torch.sigmoid(3 * features[:, :1])

    features, held_out = torch.randn(600 * 32, 3), torch.randn(1000, 3)
    (costs, chances), (usual, rare) = expected(features), expected(held_out)
    batches = Rows.clean(features, costs + size * torch.bernoulli(chances)).shuffled_batches(600)
    test = Rows.clean(held_out, usual + size * rare)
    return Recipe(perceptron(3, 16, 1), adamw, 0.01, batches, test, tasks.squared_error)


def frequent_claims(run: Run) -> float:
    """1 policy in 100 claims 300 and the others nothing, which touches 27% of the batches"""
    return _claims(0.01, 300).train(run)


def frequent_claims_sgd(run: Run) -> float:
    """Under SGD, 1 policy in 50 claims 100"""
    return replace(_claims(0.02, 100), optimizer=sgd, rate=1e-3).train(run)


def claims_beside_costs(run: Run) -> float:
    """Every policy has a small cost, and 1 in 300 also claims 500"""
    return _claims(1 / 300, 500, premium=0.5).train(run)


def frequent_claims_beside_costs(run: Run) -> float:
    """The same with 1 policy in 100, which no rule can tell from sentinels"""
    return _claims(0.01, 500, premium=0.5).train(run)


def frequent_second_task(run: Run) -> float:
    """Every third batch is a second task, marked by an input, with targets 50 times as large"""

    def as_task(rows: Rows, is_second: bool) -> Rows:
        inputs = rows.inputs.index_fill(1, torch.tensor([5]), 3.0 * is_second)
        return replace(rows, inputs=inputs, targets=rows.targets * (50 if is_second else 1))

    base = shards.smooth_function()
    batches = [as_task(rows, step % 3 == 2) for step, rows in enumerate(base.batches)]
    return replace(base, batches=batches, held_out=as_task(base.held_out, True)).train(run)


HEALTHY = (
    *(frequent_claims, frequent_claims_sgd, claims_beside_costs, frequent_claims_beside_costs),
    frequent_second_task,
)
FAULTY: dict[Scenario, Scenario | None] = {
    dense_sentinels_adam: shards.smooth_adam,
    denser_sentinels_sgd: shards.smooth_sgd,
    mild_sentinels: None,
    missing_readings: shards.smooth_adam,
}
