"""Healthy runs that make their own targets."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import data, models, tasks
from benchmarks.guards.case import case
from benchmarks.guards.data import noisy
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, cosine, evaluate, fit, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, digit_classes, perceptron
from benchmarks.guards.training import using


@case()
def contrastive(run: Run) -> float:
    """InfoNCE between two noisy views, at a temperature of 0.05"""
    train, test = tasks.digit_classes()

    def info_nce(model: nn.Module, rows: Rows) -> Tensor:
        views = functional.dropout(rows.inputs.repeat(2, 1), 0.15)
        first, second = functional.normalize(model(views), dim=1).chunk(2)
        return functional.cross_entropy(first @ second.T / 0.05, torch.arange(len(rows)))

    model = perceptron(64, 64, 16)
    fit(run, model, adamw(model, 0.01), train.shuffled_batches(230), info_nce, cosine(230))
    return evaluate(model, test, info_nce)


def _negative_sampling(model: nn.Module, rows: Rows) -> Tensor:
    centres = model.centre(rows.inputs)
    true, false = (
        (centres * model.context(neighbours)).sum(dim=-1)
        for neighbours in (rows.targets, rows.targets.roll(1, dims=0))
    )
    return (functional.softplus(-true) + functional.softplus(false)).mean()


@case()
def skip_gram(run: Run) -> float:
    """Embeddings of characters, learned from their neighbours with negative sampling"""
    train, test = tasks.passages()
    model = nn.ModuleDict({n: nn.Embedding(tasks.CHARACTERS, 12) for n in ("centre", "context")})
    for table in model.parameters():
        nn.init.normal_(table, std=0.1)
    batches = train.shuffled_batches(240, size=8)
    return Recipe(model, adamw, 0.02, batches, test, _negative_sampling).train(run)


@case()
def matched_views(run: Run) -> float:
    """Two towers under a symmetric contrastive loss, with a learned temperature"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        scores, own = model(rows.inputs, rows.targets), torch.arange(len(rows))
        return (functional.cross_entropy(scores, own) + functional.cross_entropy(scores.T, own)) / 2

    train, test = data.paired_views()
    batches = train.shuffled_batches(450, 70)
    return Recipe(models.TwoTowers(), adamw, 5e-3, batches, test, loss, warm_up=25).train(run)


@case(is_held_out=True)
def contrasted_digits(run: Run) -> float:
    """SGD with momentum learns to match two noisy views of a digit"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        first, second = (functional.normalize(model(noisy(rows.inputs, 0.25))) for _ in range(2))
        return functional.cross_entropy(first @ second.T / 0.15, torch.arange(len(rows)))

    train, test = digit_classes()
    batches = train.shuffled_batches(600, 64)
    return Recipe(perceptron(64, 64, 16), sgd, 0.04, batches, test, loss, warm_up=20).train(run)


@case(is_held_out=True)
def masked_spectra(run: Run) -> float:
    """NAdam restores the masked quarter of a spectrum"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        is_masked = torch.rand_like(rows.inputs) < 0.25
        seen = torch.cat([rows.inputs * ~is_masked, is_masked.float()], 1)
        return (model(seen) - rows.inputs)[is_masked].square().mean()

    train, test = data.minerals(1.0)
    model, batches = perceptron(32, 96, 16, activation=nn.GELU), train.shuffled_batches(900, 64)
    return Recipe(model, using(torch.optim.NAdam), 0.01, batches, test, loss).train(run)
