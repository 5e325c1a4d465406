"""Corrupts chosen batches of a recipe."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows

Damage = Callable[[Tensor], Tensor]
Change = Callable[[Rows], Rows]


def shard(recipe: Recipe, steps: Iterable[int], change: Change) -> Recipe:
    """The batches at `steps` are changed, and are known to be corrupt."""
    batches = list(recipe.batches)
    for step in steps:
        rows = batches[step]
        batches[step] = replace(change(rows), is_corrupt=torch.ones_like(rows.is_corrupt))
    return replace(recipe, batches=batches)


def damaged(recipe: Recipe, steps: Iterable[int], field: str, damage: Damage) -> Recipe:
    def change(rows: Rows) -> Rows:
        return replace(rows, **{field: damage(getattr(rows, field))})

    return shard(recipe, steps, change)


def at_random(recipe: Recipe, share: float, field: str, damage: Damage) -> Recipe:
    steps = [i for i, draw in enumerate(torch.rand(len(recipe.batches))) if draw < share]
    return damaged(recipe, steps, field, damage)


def sprinkled(recipe: Recipe, gap: int, field: str, value: float) -> Recipe:
    """One element is replaced in one batch of `gap`, at random."""
    count = len(recipe.batches)
    return damaged(recipe, torch.randperm(count)[: count // gap].tolist(), field, one_reads(value))


def one_reads(value: float) -> Damage:
    return lambda values: values.put(torch.randint(values.numel(), ()), torch.tensor(value))


def targets_times(factor: float) -> Change:
    return lambda rows: replace(rows, targets=factor * rows.targets)


def targets_plus(offset: float) -> Change:
    return lambda rows: replace(rows, targets=offset + rows.targets)


def inputs_times(factor: float) -> Change:
    return lambda rows: replace(rows, inputs=factor * rows.inputs)


def next_digit(rows: Rows) -> Rows:
    return replace(rows, targets=(rows.targets + 1) % 10)
