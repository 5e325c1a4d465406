"""Small training runs, healthy and not. Seed torch, then call one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.guards import tasks
from benchmarks.guards.tasks import Rows, Score, perceptron


def sgd(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.SGD(model.parameters(), rate, momentum=0.9, fused=True)


def adamw(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.AdamW(model.parameters(), rate, fused=True)


@dataclass(frozen=True)
class Scenario:
    model: nn.Module
    optimizer: Callable[[nn.Module, float], Optimizer]
    rate: float
    batches: list[Rows]
    held_out: Rows
    loss: Score = tasks.cross_entropy
    metric: Score | None = None  # lower is better; the loss if there is none
    warm_up: int = 1
    decays: bool = True

    def rate_at(self, step: int) -> float:
        remaining = (1 + math.cos(math.pi * step / len(self.batches))) / 2 if self.decays else 1
        return self.rate * min(1, (step + 1) / self.warm_up) * (0.05 + 0.95 * remaining)


def classifier() -> Scenario:
    """AdamW to a loss near zero, where gradient norms are heavy-tailed"""
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(800)
    return Scenario(
        perceptron(64, 64, 64, 10), adamw, 6e-3, batches, test, metric=tasks.percent_wrong
    )


def batch_norm(pixel: float = 0, rows: int = 0) -> Scenario:
    """SGD through BatchNorm"""
    train, test = tasks.digit_classes()
    batches = train.corrupted(rows, "inputs", pixel).shuffled_batches(400)
    model = perceptron(64, 64, 64, 10, norm=True)
    return Scenario(model, sgd, 0.05, batches, test, metric=tasks.percent_wrong)


def regression(target: float = 0, rows: int = 0) -> Scenario:
    """SGD regression with gradient norms far above 1"""
    train, test = tasks.digit_values()
    batches = train.corrupted(rows, "targets", target).shuffled_batches(400)
    model = perceptron(64, 64, 64, 1, norm=True)
    return Scenario(model, sgd, 3e-3, batches, test, tasks.squared_error)


def linear() -> Scenario:
    """Linear regression whose weights must grow a hundredfold"""
    train, test = tasks.diabetes()
    batches = train.shuffled_batches(200)
    return Scenario(nn.Linear(10, 1), sgd, 0.01, batches, test, tasks.squared_error)


def negative_loss() -> Scenario:
    """A likelihood that crosses zero while its gradient grows"""
    train, test = tasks.digit_halves()
    batches = train.shuffled_batches(500)
    return Scenario(perceptron(32, 64, 64, 64), adamw, 2e-3, batches, test, tasks.gaussian_nll)


def transformer(norm: bool = True) -> Scenario:
    """A character-level transformer"""
    train, test = tasks.passages()
    batches = train.shuffled_batches(300, size=8)
    return Scenario(tasks.LanguageModel(norm), adamw, 0.01, batches, test, warm_up=30)


def sorted_classes() -> Scenario:
    """A file sorted by class and never shuffled"""
    train = tasks.digit_classes()[0]
    epoch = [train[picks] for picks in train.targets.argsort(stable=True).split(32)]
    return replace(classifier(), rate=2e-3, batches=epoch * 15, decays=False)


def short_last_batch() -> Scenario:
    """Each epoch ends with 2 samples through BatchNorm"""
    batches = tasks.digit_classes()[0][:1250].shuffled_batches(590)
    return replace(batch_norm(), batches=batches, decays=False)


def summed_loss() -> Scenario:
    """A loss summed over 1 to 32 positions"""

    def summed(model: nn.Module, rows: Rows) -> Tensor:
        return tasks.cross_entropy(model, rows) * rows.targets.shape[1]

    base = transformer()
    lengths = (2 ** torch.empty(len(base.batches)).uniform_(0, 5)).round().int().tolist()
    batches = [
        Rows.clean(rows.inputs[:, :length], rows.targets[:, :length])
        for rows, length in zip(base.batches, lengths, strict=True)
    ]
    return replace(base, batches=batches, loss=summed, metric=tasks.cross_entropy)


def new_source() -> Scenario:
    """From step 300 on, the data has 2.5 times the contrast"""
    later, test = tasks.digit_halves(contrast=2.5, offset=-1)
    batches = tasks.digit_halves()[0].shuffled_batches(300) + later.shuffled_batches(200)
    model = perceptron(32, 64, 64, 32)
    return Scenario(model, sgd, 0.1, batches, test, tasks.squared_error, decays=False)


def rare_task() -> Scenario:
    """Every tenth batch is a second task with targets 100 times larger"""

    def as_task(rows: Rows, task: int) -> Rows:
        targets = torch.full((len(rows), 2), math.nan)
        targets[:, task] = rows.targets[:, 0] / 9 * 100**task
        return replace(rows, targets=targets)

    def known_targets(model: nn.Module, rows: Rows) -> Tensor:
        known = rows.targets.isfinite()
        return (model(rows.inputs)[known] - rows.targets[known]).square().mean()

    train, test = tasks.digit_values()
    batches = [as_task(b, int(n % 10 == 9)) for n, b in enumerate(train.shuffled_batches(600))]
    model = perceptron(64, 64, 64, 2)
    return Scenario(model, adamw, 5e-3, batches, as_task(test, 1), known_targets, decays=False)


def raw_pixels(leak: float = 0.1) -> Scenario:
    """Inputs of 0 to 255, which explode within ten steps"""
    train, test = tasks.digit_classes(brightness=255)
    model = perceptron(64, 64, 64, 64, 10, activation=lambda: nn.LeakyReLU(leak))
    return Scenario(model, sgd, 0.03, train.shuffled_batches(400), test, metric=tasks.percent_wrong)


def raw_pixels_relu() -> Scenario:
    """The same with ReLU, which dies and never shows a NaN"""
    return raw_pixels(leak=0)


def nan_pixel() -> Scenario:
    """A NaN pixel in 3 rows, through BatchNorm"""
    return batch_norm(math.nan, 3)


def huge_pixel() -> Scenario:
    """A pixel of 1e6 in 3 rows, through BatchNorm"""
    return batch_norm(1e6, 3)


def huge_target() -> Scenario:
    """A target of 1e4 in 3 rows"""
    return regression(1e4, 3)


def corrupt_first_batch() -> Scenario:
    """The same under AdamW, starting with a corrupt batch"""
    base = huge_target()
    first = next(rows for rows in base.batches if rows.is_corrupt.any())
    return replace(base, optimizer=adamw, rate=5e-3, batches=[first, *base.batches[1:]])


def sentinel_targets() -> Scenario:
    """1% of targets are 999, which touches a quarter of the batches"""
    return regression(999, 13)


def nan_gradient() -> Scenario:
    """A finite loss with a NaN gradient, from the root of a zero distance"""

    def with_distance(model: nn.Module, rows: Rows) -> Tensor:
        first, second = (model(row) for row in rows.inputs[:2])
        return tasks.cross_entropy(model, rows) + (first - second).square().sum().sqrt() / 1000

    base = classifier()
    batches = base.batches[:400]
    for step in (90, 210, 330):
        twins = batches[step][torch.tensor([0, 0, *range(2, 32)])]
        batches[step] = replace(twins, is_corrupt=~twins.is_corrupt)
    return replace(base, batches=batches, loss=with_distance)


def high_rate() -> Scenario:
    """A transformer with no LayerNorm warms up to too high a rate"""
    return replace(transformer(norm=False), rate=0.03, warm_up=100, decays=False)


HEALTHY = (
    *(classifier, batch_norm, regression, linear, negative_loss, transformer),
    *(sorted_classes, short_last_batch, summed_loss, new_source, rare_task),
)
FAULTY = (
    *(raw_pixels, raw_pixels_relu, nan_pixel, huge_pixel, huge_target, corrupt_first_batch),
    *(sentinel_targets, nan_gradient, high_rate),
)
