"""Healthy runs whose loss rises a lot for a good reason. They must end as they do with no guard."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import tasks
from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import adamw, cosine
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows
from benchmarks.rewind.mishaps import batches_changed, struck
from benchmarks.rewind.shaping import models, recipes


def classes_in_stages(run: Run) -> float:
    """A conv net learns three digits, then six, then all ten."""
    train, _ = tasks.digit_classes()
    stages = (train[train.targets < classes] for classes in (3, 6, 10))
    batches = [rows for stage in stages for rows in stage.shuffled_batches(170, size=20)]
    return replace(recipes.batch_norm_conv_net(), batches=batches).train(run)


def negatives(run: Run) -> float:
    """An autoencoder moves for good from digits to their negatives, turned on their side."""

    def negative(rows: Rows) -> Rows:
        pixels = 1 - rows.inputs.unflatten(1, (8, 8)).mT.flatten(1)
        return Rows.clean(pixels, pixels)

    recipe = batches_changed(range(500, 900), negative)(recipes.autoencoder())
    return replace(recipe, held_out=negative(recipe.held_out)).train(run)


def rising_noise(run: Run) -> float:
    """A denoiser's curriculum doubles the noise every 140 steps."""

    def noisy(rows: Rows, spread: float) -> Rows:
        return replace(rows, inputs=rows.targets + spread * torch.randn_like(rows.targets))

    recipe = recipes.residual_denoiser()
    batches = [noisy(rows, 0.1 * 2 ** (i // 140)) for i, rows in enumerate(recipe.batches)]
    return replace(recipe, batches=batches, held_out=noisy(recipe.held_out, 0.8)).train(run)


def supervised_code(run: Run) -> float:
    """An autoencoder's code must also name the digit from step 400, by a much larger loss term."""
    train, test = tasks.digit_classes()
    steps = itertools.count()

    def both_terms(model: nn.Module, rows: Rows, weight: float = 1) -> Tensor:
        code = model[0](rows.inputs)
        naming = functional.cross_entropy(code[:, :10], rows.targets, label_smoothing=0.1)
        return functional.mse_loss(model[1](code), rows.inputs) + weight * naming

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return both_terms(model, rows, weight=float(next(steps) >= 400))

    batches = train.shuffled_batches(800)
    return Recipe(models.autoencoder(), adamw, 5e-3, batches, test, loss, both_terms).train(run)


def grey_levels(run: Run) -> float:
    """A GRU's targets change for good from fractions to the scanner's 16 grey levels."""

    def in_levels(rows: Rows) -> Rows:
        return replace(rows, targets=rows.targets * 16)

    recipe = batches_changed(range(180, 450), in_levels)(recipes.row_gru())
    return replace(recipe, held_out=in_levels(recipe.held_out)).train(run)


def returning_tasks(run: Run) -> float:
    """Two tasks with different labels for the same digits take turns of 130 steps."""

    def relabelled(rows: Rows) -> Rows:
        return replace(rows, targets=9 - rows.targets)

    recipe = recipes.residual_classifier()
    batches = [relabelled(rows) if i // 130 % 2 else rows for i, rows in enumerate(recipe.batches)]
    return replace(recipe, batches=batches, rate=0.03, decays=False).train(run)


def doubling_restarts(run: Run) -> float:
    """An autoencoder's high rate decays and restarts, in cycles of 60, 120, 240 and 480 steps."""
    factors = [cosine(length)(i) for length in (60, 120, 240, 480) for i in range(length)]
    recipe = replace(recipes.adamw_autoencoder(), rate=0.03, decays=False)
    return replace(recipe, rate_factor=factors.__getitem__).train(run)


def high_peak(run: Run) -> float:
    """An LSTM's one cycle climbs to a rate at which the loss rises again, and then anneals."""

    def factor(step: int) -> float:
        return 12 ** (step / 306) if step < 306 else 12 * (1 - (step - 306) / 374) ** 2

    recipe = replace(recipes.row_lstm(), rate=8e-3, warm_up=1, decays=False)
    return replace(recipe, rate_factor=factor).train(run)


def probe_then_tune(run: Run) -> float:
    """A residual MLP trains its head alone, then everything, with no new warm-up."""
    train, test = tasks.digit_classes()
    model = models.residual_mlp(64, 10, norm=True, width=48)
    model[:-1].requires_grad_(False)
    batches = train.shuffled_batches(620)
    recipe = Recipe(model, adamw, 0.025, batches, test, recipes.smoothed_entropy)
    return struck(240, lambda model, _: model.requires_grad_())(recipe).train(run)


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


def longer_copies(run: Run) -> float:
    """An LSTM learns to repeat 2 characters, then 4, then 8."""

    def copies(rows: Rows, length: int) -> Rows:
        text = rows.inputs[:, :length]
        return Rows.clean(torch.cat([text, torch.zeros_like(text)], dim=1), text)

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        answers = model(rows.inputs).chunk(2, dim=1)[1]
        return functional.cross_entropy(answers.flatten(0, 1), rows.targets.flatten())

    train, test = tasks.passages(16)
    batches = [copies(rows, n) for n in (2, 4, 8) for rows in train.shuffled_batches(160, size=16)]
    return Recipe(models.character_lstm(), adamw, 0.02, batches, copies(test, 8), loss).train(run)


def late_augmentation(run: Run) -> float:
    """A transformer's digits are shifted and partly erased from mid-run, and when held out."""

    def augmented(rows: Rows) -> Rows:
        pixels = rows.inputs * (torch.rand_like(rows.inputs) > 0.2)
        places = (torch.arange(64) + torch.randint(-1, 2, (len(rows), 1))) % 64
        return replace(rows, inputs=pixels.gather(1, places))

    recipe = batches_changed(range(230, 460), augmented)(recipes.encoder())
    return replace(recipe, held_out=augmented(recipe.held_out)).train(run)


SHIFTS: tuple[Scenario, ...] = (
    classes_in_stages,
    negatives,
    rising_noise,
    supervised_code,
    grey_levels,
    returning_tasks,
    doubling_restarts,
    high_peak,
    probe_then_tune,
    pruned_in_rounds,
    longer_copies,
    late_augmentation,
)
