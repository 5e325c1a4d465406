"""Sound runs whose loss rises because their data has changed for good."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import data, models, tasks
from benchmarks.guards.case import case
from benchmarks.guards.data import in_turns
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron
from benchmarks.guards.training import adam, gaussian_loss, perplexity
from benchmarks.rewind import recipes
from benchmarks.rewind.mishaps import batches_changed


@case()
def classes_in_stages(run: Run) -> float:
    """A conv net learns three digits, then six, then all ten."""
    train, _ = tasks.digit_classes()
    stages = (train[train.targets < classes] for classes in (3, 6, 10))
    batches = [rows for stage in stages for rows in stage.shuffled_batches(170, size=20)]
    return replace(recipes.batch_norm_conv_net(), batches=batches).train(run)


@case()
def negatives(run: Run) -> float:
    """An autoencoder moves for good from digits to their negatives, turned on their side."""

    def negative(rows: Rows) -> Rows:
        pixels = 1 - rows.inputs.unflatten(1, (8, 8)).mT.flatten(1)
        return Rows.clean(pixels, pixels)

    recipe = batches_changed(range(500, 900), negative)(recipes.autoencoder())
    return replace(recipe, held_out=negative(recipe.held_out)).train(run)


@case()
def rising_noise(run: Run) -> float:
    """A denoiser's curriculum doubles the noise every 140 steps."""

    def noisy(rows: Rows, spread: float) -> Rows:
        return replace(rows, inputs=rows.targets + spread * torch.randn_like(rows.targets))

    recipe = recipes.residual_denoiser()
    batches = [noisy(rows, 0.1 * 2 ** (i // 140)) for i, rows in enumerate(recipe.batches)]
    return replace(recipe, batches=batches, held_out=noisy(recipe.held_out, 0.8)).train(run)


@case()
def grey_levels(run: Run) -> float:
    """A GRU's targets change for good from fractions to the scanner's 16 grey levels."""

    def in_levels(rows: Rows) -> Rows:
        return replace(rows, targets=rows.targets * 16)

    recipe = batches_changed(range(180, 450), in_levels)(recipes.row_gru())
    return replace(recipe, held_out=in_levels(recipe.held_out)).train(run)


@case()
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


@case()
def late_augmentation(run: Run) -> float:
    """A transformer's digits are shifted and partly erased from mid-run, and when held out."""

    def augmented(rows: Rows) -> Rows:
        pixels = rows.inputs * (torch.rand_like(rows.inputs) > 0.2)
        places = (torch.arange(64) + torch.randint(-1, 2, (len(rows), 1))) % 64
        return replace(rows, inputs=pixels.gather(1, places))

    recipe = batches_changed(range(230, 460), augmented)(recipes.encoder())
    return replace(recipe, held_out=augmented(recipe.held_out)).train(run)


@case()
def refitted_plant(run: Run) -> float:
    """A regressor's plant is replaced for good by another at step 470 of 1100."""
    (old, _), (new, test) = data.plant(), data.plant(2)
    batches = in_turns([old, new], (470, 630), 32)
    return replace(recipes.plant(), batches=batches, held_out=test).train(run)


@case()
def faster_waves(run: Run) -> float:
    """A forecaster's signal moves for good to higher frequencies, in the last quarter."""
    (slow, _), (fast, test) = data.waves(), data.waves(1.2, 1.8)
    batches = in_turns([slow, fast], (590, 190), 36)
    return replace(recipes.forecaster(), batches=batches, held_out=test).train(run)


@case(is_held_out=True)
def likelihood_through_zero(run: Run) -> float:
    """A Gaussian loss falls below zero, and goes back to about zero with a noisier sensor."""
    (fine, _), (coarse, test) = data.arm(jitter=0.03), data.arm(jitter=0.24)
    batches = fine.shuffled_batches(900, 64) + coarse.shuffled_batches(500, 64)
    model = perceptron(3, 64, 64, 4, activation=nn.Tanh)
    metric = perplexity(gaussian_loss)
    return Recipe(model, adam, 4e-3, batches, test, gaussian_loss, metric, warm_up=40).train(run)


@case(is_held_out=True)
def from_echoes_to_chains(run: Run) -> float:
    """A transformer moves for good to a language that is harder to predict, at step 200 of 440."""
    recipe = recipes.pre_norm(warm_up=20)
    train, test = data.chain_text()
    batches = recipe.batches[:200] + train.shuffled_batches(240, 10)
    return replace(recipe, rate=0.01, batches=batches, held_out=test).train(run)


@case(is_held_out=True)
def forecast_further_ahead(run: Run) -> float:
    """An LSTM's horizon moves from 0 to 2 and then to 5 moments ahead, where less can be known."""

    def ahead(rows: Rows, moments: int) -> Rows:
        length = rows.inputs.shape[1] - moments
        return replace(rows, inputs=rows.inputs[:, :length], targets=rows.targets[:, moments:])

    recipe = recipes.spring()
    horizons = [0] * 300 + [2] * 200 + [5] * 250
    batches = list(itertools.starmap(ahead, zip(recipe.batches, horizons, strict=True)))
    return replace(recipe, batches=batches, held_out=ahead(recipe.held_out, 5)).train(run)
