"""Healthy runs that unfreeze, prune or reset weights, or add a term to the loss."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional

from benchmarks.guards import data, tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, evaluate, fit, sgd
from benchmarks.guards.tasks import Rows, cross_entropy, perceptron, squared_error
from benchmarks.guards.training import nesterov, root_squared_error


@case()
def unfreezing(run: Run) -> float:
    """The head is trained alone until it settles, and then the body is unfrozen"""
    train, test = tasks.digit_classes(brightness=4)
    model = perceptron(64, 64, 16, 10)
    # Not fused: that kernel fails when only some parameters have a momentum buffer.
    step = run.guarded(model, torch.optim.SGD(model.parameters(), 0.03, momentum=0.9))
    model[:-1].requires_grad_(False)
    for index, rows in enumerate(train.shuffled_batches(400, size=128)):
        if index == 320:
            model.requires_grad_(True)
        step(tasks.cross_entropy(model, rows))
    return evaluate(model, test)


@case()
def late_loss_term(run: Run) -> float:
    """A reconstruction term, summed over pixels, is switched on once the classifier has settled"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 64, 74)

    def objective(model: nn.Module, rows: Rows, weight: float = 10) -> torch.Tensor:
        logits, pixels = model(rows.inputs).split([10, 64], dim=1)
        mismatch = (pixels - rows.inputs).square().sum(dim=1).mean()
        return functional.cross_entropy(logits, rows.targets) + weight * mismatch

    step = run.guarded(model, adamw(model, 5e-3))
    for index, rows in enumerate(train.shuffled_batches(300)):
        step(objective(model, rows, weight=10 * (index >= 210)))
    return evaluate(model, test, objective)


@case()
def pruning(run: Run) -> float:
    """The smallest 85% of the weights are pruned at once, and SGD has 50 steps to recover"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 64, 10)
    step = run.guarded(model, sgd(model, 0.1))
    batches = train.shuffled_batches(450, size=64)
    for rows in batches[:400]:
        step(tasks.cross_entropy(model, rows))
    weights = [layer.weight.detach() for layer in model[::2]]
    masks = [weight.abs() > weight.abs().quantile(0.85) for weight in weights]

    def prune() -> None:
        for weight, mask in zip(weights, masks, strict=True):
            weight.mul_(mask)

    prune()
    for rows in batches[400:]:
        step(tasks.cross_entropy(model, rows))
        prune()
    return evaluate(model, test)


@case()
def layer_resets(run: Run) -> float:
    """The last two layers are drawn anew every 80 steps of SGD, the last time 30 from the end"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 48, 48, 10, norm=True)

    def batches() -> Iterator[Rows]:
        for index, rows in enumerate(train.shuffled_batches(190, size=64)):
            if index in (80, 160):
                model[3].reset_parameters()
                model[6].reset_parameters()
            yield rows

    fit(run, model, sgd(model, 0.1), batches())
    return evaluate(model, test)


@case()
def thawed_from_the_top(run: Run) -> float:
    """SGD trains a head on frozen layers, and then unfreezes one more layer every 200 steps"""
    train, test = data.kiln()
    model = perceptron(10, 48, 48, 48, 1)
    optimizer = nesterov(model, 0.04)
    model.requires_grad_(False)

    def batches() -> Iterator[Rows]:
        for layer, steps in ((6, 200), (4, 200), (2, 200), (0, 500)):
            model[layer].requires_grad_(True)
            yield from train.shuffled_batches(steps, 48)

    fit(run, model, optimizer, batches(), squared_error, lambda step: min(1, (1100 - step) / 250))
    return evaluate(model, test, root_squared_error)


@case(is_held_out=True)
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
