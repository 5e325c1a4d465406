"""Sound runs whose data leaves and comes back, which looks like a bad shard."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import data, models
from benchmarks.guards.case import case
from benchmarks.guards.data import in_turns
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron
from benchmarks.rewind import recipes


@case()
def returning_tasks(run: Run) -> float:
    """Two tasks with different labels for the same digits take turns of 130 steps."""

    def relabelled(rows: Rows) -> Rows:
        return replace(rows, targets=9 - rows.targets)

    recipe = recipes.residual_classifier()
    batches = [relabelled(rows) if i // 130 % 2 else rows for i, rows in enumerate(recipe.batches)]
    return replace(recipe, batches=batches, rate=0.03, decays=False).train(run)


@case()
def second_language(run: Run) -> float:
    """A decoder reads a second language for 70 and 25 steps in between, and is scored on both."""
    trains, tests = zip(data.sentences(), data.sentences(1), strict=True)
    batches = in_turns(list(trains), (150, 70, 110, 25, 45), 12)
    model = models.Decoder(2 * data.TOKENS)
    return Recipe(model, adamw, 4e-3, batches, data.joined(*tests), warm_up=20).train(run)


@case()
def three_heads(run: Run) -> float:
    """Three tasks with a head each take turns of 40 to 260 steps, and all three are scored."""

    def tagged(rows: Rows, task: int) -> Rows:
        return replace(rows, inputs=functional.pad(rows.inputs, (0, 1), value=task))

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        heads = model(rows.inputs[:, :-1]).unflatten(1, (3, 4))
        chosen = heads[torch.arange(len(rows)), rows.inputs[:, -1].long()]
        return functional.mse_loss(chosen, rows.targets)

    trains, tests = ([tagged(data.plant(task)[part], task) for task in range(3)] for part in (0, 1))
    batches = in_turns(trains, (260, 90, 150, 180, 120, 40, 110), 32)
    model = perceptron(12, 96, 12, activation=nn.Tanh)
    return Recipe(model, adamw, 6e-3, batches, data.joined(*tests), loss).train(run)


@case()
def visiting_users(run: Run) -> float:
    """A third of a recommender's users come for just 140 and 60 steps, and all users are scored."""
    train, _ = data.user_ratings()
    is_visitor = train.inputs[:, 0] < data.USERS // 3
    sources = [train[~is_visitor], train[is_visitor]]
    batches = in_turns(sources, (480, 140, 330, 60, 190), 96)
    return replace(recipes.recommender(), batches=batches, rate=0.5).train(run)


@case()
def noisy_site(run: Run) -> float:
    """A survey twice visits a region with far noisier heights, and the whole map is scored."""
    train, _ = data.terrain()
    is_east = train.inputs[:, 0] > 0.3
    east = train[is_east]
    east = replace(east, targets=east.targets + 0.7 * torch.randn_like(east.targets))
    batches = in_turns([train[~is_east], east], (350, 210, 270, 290, 80), 64)
    return replace(recipes.terrain(), batches=batches, rate=4e-3).train(run)
