"""Rate schedules other than the cosine."""

from dataclasses import replace

from benchmarks.guards.loops import Schedule
from benchmarks.guards.recipes import Recipe


def _with(recipe: Recipe, schedule: Schedule) -> Recipe:
    return replace(recipe, decays=False, rate_factor=schedule)


def linear(recipe: Recipe) -> Recipe:
    return _with(recipe, lambda step: 1 - step / len(recipe.batches))


def trapezoid(recipe: Recipe) -> Recipe:
    """Flat, and then straight down over the last fifth of the run."""
    return _with(recipe, lambda step: min(1, 5 * (1 - step / len(recipe.batches))))


def staircase(recipe: Recipe) -> Recipe:
    """Divided by 5 at 60% and at 85% of the run."""
    steps = len(recipe.batches)
    return _with(recipe, lambda step: 0.2 ** sum(step >= at * steps for at in (0.6, 0.85)))


def inverse_root(recipe: Recipe) -> Recipe:
    return _with(recipe, lambda step: max(1, step / recipe.warm_up) ** -0.5)
