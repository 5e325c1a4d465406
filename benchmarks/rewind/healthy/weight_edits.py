"""Sound runs that prune, reset or unfreeze their own weights."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.guards import models, tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, squared_error
from benchmarks.rewind import recipes
from benchmarks.rewind.mishaps import struck


@case()
def probe_then_tune(run: Run) -> float:
    """A residual MLP trains its head alone, then everything, with no new warm-up."""
    train, test = tasks.digit_classes()
    model = models.residual_mlp(64, 10, norm=True, width=48)
    model[:-1].requires_grad_(False)
    batches = train.shuffled_batches(620)
    recipe = Recipe(model, adamw, 0.025, batches, test, recipes.smoothed_entropy)
    return struck(240, lambda model, _: model.requires_grad_())(recipe).train(run)


@case()
def pruned_in_rounds(run: Run) -> float:
    """An autoencoder loses half of its weights for good at step 300, and 80% at step 550."""
    recipe = recipes.adamw_autoencoder()
    matrices = [weight for weight in recipe.model.parameters() if weight.ndim == 2]
    masks = [torch.ones_like(weight) for weight in matrices]
    shares = {300: 0.5, 550: 0.8}
    steps = itertools.count()

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        share = shares.get(next(steps))
        with torch.no_grad():
            for weight, mask in zip(matrices, masks, strict=True):
                if share is not None:
                    sizes = weight.abs() * mask
                    mask.copy_(sizes > sizes.quantile(share))
                weight.mul_(mask)
        return tasks.squared_error(model, rows)

    return replace(recipe, loss=loss).train(run)


@case()
def shrink_and_perturb(run: Run) -> float:
    """A SwiGLU net's weights shrink to 30% and get noise, at steps 190 and 370."""

    def edit(model: nn.Module, _: object) -> None:
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.mul_(0.3).add_(0.05 * torch.randn_like(weight))

    return struck(370, edit)(struck(190, edit)(recipes.clusters())).train(run)


@case()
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


@case(is_held_out=True)
def pruned_at_once(run: Run) -> float:
    """The smallest 80% of a regressor's inner weights are pruned for good, at step 700 of 1400."""
    recipe, steps = recipes.arm(), itertools.count()
    masks: list[tuple[Tensor, Tensor]] = []

    def score(model: nn.Module, rows: Rows) -> Tensor:
        if next(steps) == 700:
            inner = map(model.get_parameter, ("2.weight", "4.weight"))
            masks.extend((weight, weight.abs() > weight.abs().quantile(0.8)) for weight in inner)
        with torch.no_grad():
            for weight, mask in masks:
                weight.mul_(mask)
        return squared_error(model, rows)

    return replace(recipe, loss=score).train(run)


@case(is_held_out=True)
def new_head_new_labels(run: Run) -> float:
    """A conv net learns three coarse classes, and at step 350 gets a new head for six fine ones."""

    def new_head(model: nn.Module, optimizer: Optimizer) -> None:
        head = model.get_submodule("6")
        assert isinstance(head, nn.Linear)
        head.reset_parameters()

    recipe = recipes.gratings()
    coarse = [replace(rows, targets=rows.targets // 2) for rows in recipe.batches[:350]]
    recipe = replace(recipe, batches=coarse + recipe.batches[350:])
    return struck(350, new_head)(recipe).train(run)
