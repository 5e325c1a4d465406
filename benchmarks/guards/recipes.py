"""Supervised runs as data, so that a scenario can be another with one thing changed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.guards import tasks
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import Schedule, adamw, constant, cosine, evaluate, fit, sgd
from benchmarks.guards.tasks import Rows, Score, perceptron


@dataclass(frozen=True)
class Recipe:
    model: nn.Module
    optimizer: Callable[[nn.Module, float], Optimizer]
    rate: float
    batches: list[Rows]
    held_out: Rows
    loss: Score = tasks.cross_entropy
    metric: Score | None = None  # lower is better; the loss if there is none
    warm_up: int = 1
    decays: bool = True
    rate_factor: Schedule = constant

    def train(self, run: Run) -> float:
        decay = cosine(len(self.batches)) if self.decays else constant

        def schedule(step: int) -> float:
            return min(1, (step + 1) / self.warm_up) * decay(step) * self.rate_factor(step)

        optimizer = self.optimizer(self.model, self.rate)
        fit(run, self.model, optimizer, self.batches, self.loss, schedule)
        return evaluate(self.model, self.held_out, self.metric or self.loss)


def classifier() -> Recipe:
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(800)
    model = perceptron(64, 64, 64, 10)
    return Recipe(model, adamw, 6e-3, batches, test, metric=tasks.percent_wrong)


def batch_norm(pixel: float = 0, rows: int = 0) -> Recipe:
    train, test = tasks.digit_classes()
    batches = train.corrupted(rows, "inputs", pixel).shuffled_batches(400)
    model = perceptron(64, 64, 64, 10, norm=True)
    return Recipe(model, sgd, 0.05, batches, test, metric=tasks.percent_wrong)


def regression(target: float = 0, rows: int = 0) -> Recipe:
    train, test = tasks.digit_values()
    batches = train.corrupted(rows, "targets", target).shuffled_batches(400)
    model = perceptron(64, 64, 64, 1, norm=True)
    return Recipe(model, sgd, 3e-3, batches, test, tasks.squared_error)


def negative_loss() -> Recipe:
    train, test = tasks.digit_halves()
    batches = train.shuffled_batches(500)
    return Recipe(perceptron(32, 64, 64, 64), adamw, 2e-3, batches, test, tasks.gaussian_nll)


def transformer(norm: bool = True) -> Recipe:
    train, test = tasks.passages()
    batches = train.shuffled_batches(300, size=8)
    return Recipe(tasks.LanguageModel(norm), adamw, 0.01, batches, test, warm_up=30)


def smooth_function(noise: float = 0.1) -> Recipe:
    def rows(count: int) -> Rows:
        inputs = torch.randn(count, 6)
        targets = inputs[:, :1] * inputs[:, 1:2].tanh() + inputs[:, 2:3]
        return Rows.clean(inputs, targets + noise * torch.randn(count, 1))

    batches, model = [rows(32) for _ in range(400)], perceptron(6, 32, 1)
    return Recipe(model, adamw, 0.01, batches, rows(2000), tasks.squared_error, decays=False)


def inpainter() -> Recipe:
    train, test = tasks.digit_halves()
    batches = train.shuffled_batches(400)
    return Recipe(perceptron(32, 64, 32), adamw, 3e-3, batches, test, tasks.squared_error)
