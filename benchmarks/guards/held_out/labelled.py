"""Sound supervised runs."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.held_out import data
from benchmarks.guards.loops import adamw, cosine, evaluate, fit, plain_sgd, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted import models
from benchmarks.guards.scenarios.assorted.data import SYMBOLS, chain_text
from benchmarks.guards.scenarios.assorted.training import adam, nesterov, root_squared_error, using
from benchmarks.guards.tasks import Rows, cross_entropy, perceptron, squared_error


def pulse_net(*, norm: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv1d(1, 12, 7),
        nn.BatchNorm1d(12) if norm else nn.Identity(),
        nn.ReLU(),
        nn.Conv1d(12, 16, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveMaxPool1d(1),
        nn.Flatten(),
        nn.Linear(16, 5),
    )


class _Factors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(200, 6) / 50)

    def forward(self, pairs: Tensor) -> Tensor:
        return self.table[pairs].prod(1).sum(1, keepdim=True)


def minerals_step_decay(run: Run) -> float:
    """SGD without momentum sorts minerals, with two tenfold cuts of the rate"""
    train, test = data.minerals()
    model, batches = perceptron(16, 72, 6), train.shuffled_batches(1500, 24)
    optimizer = plain_sgd(model, 0.3)
    fit(run, model, optimizer, batches, schedule=lambda i: 0.1 ** ((i >= 900) + (i >= 1300)))
    return evaluate(model, test)


def turbine_warm_restarts(run: Run) -> float:
    """AdamW predicts a turbine's output, with three cosine cycles"""
    train, test = data.turbine()
    model, decay = perceptron(8, 56, 56, 2, activation=nn.SiLU), cosine(350)
    batches = train.shuffled_batches(1050, 48)
    fit(run, model, adamw(model, 0.012), batches, squared_error, lambda i: decay(i % 350))
    return evaluate(model, test, root_squared_error)


def pulses_one_cycle(run: Run) -> float:
    """A conv net with batch norm sorts pulses, under Nesterov SGD with a long warm-up"""
    train, test = data.pulses()
    batches = train.shuffled_batches(350, 32)
    return Recipe(pulse_net(norm=True), nesterov, 0.12, batches, test, warm_up=100).train(run)


def spot_masks(run: Run) -> float:
    """A conv net under RMSprop segments spots, with a Dice term in the loss"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        logits = model(rows.inputs)
        found = logits.sigmoid()
        dice = 2 * (found * rows.targets).sum() / (found + rows.targets).sum()
        return functional.binary_cross_entropy_with_logits(logits, rows.targets) + 1 - dice

    train, test = data.spots()
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
    batches = train.shuffled_batches(320, 12)
    return Recipe(model, using(torch.optim.RMSprop), 6e-3, batches, test, loss).train(run)


def transformer_growing_batches(run: Run) -> float:
    """A transformer under AdamW models text, with batches that grow from 4 rows to 32"""
    train, test = chain_text(12)
    model = models.Transformer(SYMBOLS, depth=1, norm_first=True, length=12)
    batches = [rows for size in (4, 12, 32) for rows in train.shuffled_batches(80, size)]
    optimizer = using(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    return Recipe(model, optimizer, 0.012, batches, test, warm_up=25).train(run)


def film_factors(run: Run) -> float:
    """Adagrad factorises a table of ratings, from a start near zero"""
    train, test = data.ratings()
    optimizer, batches = using(torch.optim.Adagrad), train.shuffled_batches(1400, 128)
    recipe = Recipe(_Factors(), optimizer, 0.15, batches, test, squared_error, root_squared_error)
    return replace(recipe, decays=False).train(run)


def fleet_claims(run: Run) -> float:
    """Adam predicts claims, of which one in a hundred is rightly 25 times as large"""
    train, test = data.claims()
    model, batches = perceptron(7, 48, 48, 1), train.shuffled_batches(1400, 24)
    return Recipe(model, adam, 8e-3, batches, test, squared_error, root_squared_error).train(run)


def long_tailed_visits(run: Run) -> float:
    """Poisson regression under SGD, on counts that are mostly below 5 and at times in hundreds"""

    def deviance(model: nn.Module, rows: Rows) -> Tensor:
        counts = rows.targets
        least = (counts - torch.xlogy(counts, counts)).mean()
        return functional.poisson_nll_loss(model(rows.inputs), counts) - least

    train, test = data.visits()
    model, batches = perceptron(5, 40, 1, activation=nn.Tanh), train.shuffled_batches(1400, 64)
    return Recipe(model, sgd, 4e-3, batches, test, deviance, warm_up=50).train(run)


def minerals_thawed_in_stages(run: Run) -> float:
    """A classifier is fine-tuned for a new spectrometer, and unfrozen one layer at a time"""
    model = perceptron(16, 48, 48, 6)
    source = torch.optim.Adam(model.parameters(), 6e-3, fused=True)
    for rows in data.minerals()[0].shuffled_batches(300, 64):
        source.zero_grad()
        cross_entropy(model, rows).backward()
        source.step()
    train, test = data.minerals(0.7)
    model[-1].reset_parameters()
    model.requires_grad_(False)
    step = run.guarded(model, adamw(model, 2e-3))
    for layer in (4, 2, 0):
        model[layer].requires_grad_(True)
        for rows in train.shuffled_batches(250, 64):
            step(cross_entropy(model, rows))
    return evaluate(model, test)


def tides_lengthening_windows(run: Run) -> float:
    """An LSTM forecasts tides with a loss summed over time, on windows of 4, 12 and 36 readings"""

    def summed(model: nn.Module, rows: Rows) -> Tensor:
        return squared_error(model, rows) * rows.inputs.shape[1]

    batches = [rows for n in (4, 12, 36) for rows in data.tides(n)[0].shuffled_batches(150, 16)]
    model, test = models.Recurrent(nn.LSTM(1, 20), 1), data.tides(36)[1]
    return Recipe(model, adam, 0.015, batches, test, summed, root_squared_error).train(run)


def spectrometer_swapped(run: Run) -> float:
    """SGD with momentum sorts minerals, and the data move to another spectrometer in mid-run"""
    train, test = data.minerals(1.0)
    batches = data.minerals()[0].shuffled_batches(550, 64) + train.shuffled_batches(650, 64)
    return Recipe(perceptron(16, 64, 32, 6), sgd, 0.04, batches, test).train(run)


HEALTHY: tuple[Scenario, ...] = (
    minerals_step_decay,
    turbine_warm_restarts,
    pulses_one_cycle,
    spot_masks,
    transformer_growing_batches,
    film_factors,
    fleet_claims,
    long_tailed_visits,
    minerals_thawed_in_stages,
    tides_lengthening_windows,
    spectrometer_swapped,
)
