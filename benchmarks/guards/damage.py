"""Corrupts chosen batches of a recipe."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.guards.recipes import Recipe


def damaged(
    recipe: Recipe, steps: Iterable[int], field: str, damage: Callable[[Tensor], Tensor]
) -> Recipe:
    batches = list(recipe.batches)
    for step in steps:
        rows = batches[step]
        changed = {field: damage(getattr(rows, field))}
        batches[step] = replace(rows, is_corrupt=torch.ones_like(rows.is_corrupt), **changed)
    return replace(recipe, batches=batches)
