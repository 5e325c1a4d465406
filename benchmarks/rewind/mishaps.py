"""Ways to spoil a recipe, so that a dying run is its healthy twin with one thing changed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.guards.harness import Run
from benchmarks.guards.loops import Schedule
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows

Mishap = Callable[[Recipe], Recipe]


@dataclass(frozen=True)
class Dying:
    description: str
    recipe: Callable[[], Recipe]
    mishap: Mishap
    is_held_out: bool = False  # see Note [Held-out cases]

    def twin(self, run: Run) -> float:
        return self.recipe().train(run)

    def train(self, run: Run) -> float:
        return self.mishap(self.recipe()).train(run)


def rate_times(factor: Schedule) -> Mishap:
    return lambda recipe: replace(recipe, rate_factor=factor)


def batches_changed(steps: range, change: Callable[[Rows], Rows]) -> Mishap:
    def spoil(recipe: Recipe) -> Recipe:
        batches = [change(rows) if i in steps else rows for i, rows in enumerate(recipe.batches)]
        return replace(recipe, batches=batches)

    return spoil


def struck(step: int, fault: Callable[[nn.Module, Optimizer], object]) -> Mishap:
    """The fault happens once, just before that step's forward pass."""

    def spoil(recipe: Recipe) -> Recipe:
        made: list[Optimizer] = []

        def optimizer(model: nn.Module, rate: float) -> Optimizer:
            made.append(recipe.optimizer(model, rate))
            return made[0]

        def loss(model: nn.Module, rows: Rows) -> Tensor:
            if rows is recipe.batches[step]:
                with torch.no_grad():
                    fault(model, made[0])
            return recipe.loss(model, rows)

        return replace(recipe, optimizer=optimizer, loss=loss)

    return spoil


def in_weight(step: int, name: str, fault: Callable[[Tensor], None]) -> Mishap:
    return struck(step, lambda model, _: fault(model.get_parameter(name)))


def in_state(step: int, name: str, key: str, fault: Callable[[Tensor], None]) -> Mishap:
    return struck(
        step, lambda model, optimizer: fault(optimizer.state[model.get_parameter(name)][key])
    )


def flip_bit(tensor: Tensor, bit: int = 30) -> None:
    """Of the largest value below 1. Like a fault in memory, it leaves torch's version alone."""
    values = tensor.data.view(-1)
    values.view(torch.int32)[values.where(values < 1, 0).argmax()] ^= 1 << bit
