"""Healthy runs whose loss rises a lot for a good reason. They must end as they do with no guard."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import adamw
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron, squared_error
from benchmarks.rewind.mishaps import struck
from benchmarks.rewind.shaping.varied import data, models, recipes


def _in_turns(sources: list[Rows], lengths: tuple[int, ...], size: int) -> list[Rows]:
    turns = zip(itertools.cycle(sources), lengths)
    return [rows for source, steps in turns for rows in source.shuffled_batches(steps, size)]


def refitted_plant(run: Run) -> float:
    """A regressor's plant is replaced for good by another at step 470 of 1100."""
    (old, _), (new, test) = data.plant(), data.plant(2)
    batches = _in_turns([old, new], (470, 630), 32)
    return replace(recipes.plant(), batches=batches, held_out=test).train(run)


def faster_waves(run: Run) -> float:
    """A forecaster's signal moves for good to higher frequencies, in the last quarter."""
    (slow, _), (fast, test) = data.waves(), data.waves(1.2, 1.8)
    batches = _in_turns([slow, fast], (590, 190), 36)
    return replace(recipes.forecaster(), batches=batches, held_out=test).train(run)


def second_language(run: Run) -> float:
    """A decoder reads a second language for 70 and 25 steps in between, and is scored on both."""
    trains, tests = zip(data.sentences(), data.sentences(1), strict=True)
    batches = _in_turns(list(trains), (150, 70, 110, 25, 45), 12)
    model = models.Decoder(2 * data.TOKENS)
    return Recipe(model, adamw, 4e-3, batches, data.joined(*tests), warm_up=20).train(run)


def three_heads(run: Run) -> float:
    """Three tasks with a head each take turns of 40 to 260 steps, and all three are scored."""

    def tagged(rows: Rows, task: int) -> Rows:
        return replace(rows, inputs=functional.pad(rows.inputs, (0, 1), value=task))

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        heads = model(rows.inputs[:, :-1]).unflatten(1, (3, 4))
        chosen = heads[torch.arange(len(rows)), rows.inputs[:, -1].long()]
        return functional.mse_loss(chosen, rows.targets)

    trains, tests = ([tagged(data.plant(task)[part], task) for task in range(3)] for part in (0, 1))
    batches = _in_turns(trains, (260, 90, 150, 180, 120, 40, 110), 32)
    model = perceptron(12, 96, 12, activation=nn.Tanh)
    return Recipe(model, adamw, 6e-3, batches, data.joined(*tests), loss).train(run)


def visiting_users(run: Run) -> float:
    """A third of a recommender's users come for just 140 and 60 steps, and all users are scored."""
    train, _ = data.ratings()
    is_visitor = train.inputs[:, 0] < data.USERS // 3
    sources = [train[~is_visitor], train[is_visitor]]
    batches = _in_turns(sources, (480, 140, 330, 60, 190), 96)
    return replace(recipes.recommender(), batches=batches, rate=0.5).train(run)


def noisy_site(run: Run) -> float:
    """A survey twice visits a region with far noisier heights, and the whole map is scored."""
    train, _ = data.terrain()
    is_east = train.inputs[:, 0] > 0.3
    east = train[is_east]
    east = replace(east, targets=east.targets + 0.7 * torch.randn_like(east.targets))
    batches = _in_turns([train[~is_east], east], (350, 210, 270, 290, 80), 64)
    return replace(recipes.terrain(), batches=batches, rate=4e-3).train(run)


def sawtooth_restarts(run: Run) -> float:
    """A forecaster's high rate falls to zero and restarts, in cycles of 310, 170 and 300 steps."""
    factors = [(1 - step / length) ** 2 for length in (310, 170, 300) for step in range(length)]
    return replace(recipes.forecaster(), rate=0.025, rate_factor=factors.__getitem__).train(run)


def shrink_and_perturb(run: Run) -> float:
    """A SwiGLU net's weights shrink to 30% and get noise, at steps 190 and 370."""

    def edit(model: nn.Module, _: object) -> None:
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.mul_(0.3).add_(0.05 * torch.randn_like(weight))

    return struck(370, edit)(struck(190, edit)(recipes.clusters())).train(run)


def low_rank_from_midway(run: Run) -> float:
    """A coordinate net's inner matrices are cut to rank 3 at step 640, and held to it."""
    steps = itertools.count()

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        step = next(steps)
        if step >= 640 and step % 8 == 0:
            _truncate(model)
        return squared_error(model, rows)

    def metric(model: nn.Module, rows: Rows) -> Tensor:
        _truncate(model)
        return squared_error(model, rows)

    return replace(recipes.terrain(), loss=loss, metric=metric).train(run)


@torch.no_grad()
def _truncate(model: nn.Module) -> None:
    for name in ("2.weight", "4.weight"):
        weight = model.get_parameter(name)
        left, sizes, right = torch.linalg.svd(weight)
        weight.copy_(left[:, :3] * sizes[:3] @ right[:3])


def pretrain_then_classify(run: Run) -> float:
    """A SwiGLU net learns to reconstruct its inputs for 230 steps, and then to classify them."""
    steps = itertools.count()

    def naming(model: nn.Module, rows: Rows) -> Tensor:
        return functional.cross_entropy(model(rows.inputs)[:, 16:], rows.targets)

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        if next(steps) < 230:
            return functional.mse_loss(model(rows.inputs)[:, :16], rows.inputs)
        return naming(model, rows)

    model = models.gated_mlp(16, 16 + 8)
    return replace(recipes.clusters(), model=model, loss=loss, metric=naming).train(run)


SHIFTS: tuple[Scenario, ...] = (
    refitted_plant,
    faster_waves,
    second_language,
    three_heads,
    visiting_users,
    noisy_site,
    sawtooth_restarts,
    shrink_and_perturb,
    low_rank_from_midway,
    pretrain_then_classify,
)
