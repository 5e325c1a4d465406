"""Likelihoods that sharpen until the loss is negative, and then blow up. The data is clean."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.guards import data, models, tasks, training
from benchmarks.guards.case import case
from benchmarks.guards.data import crescent
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, evaluate, fit, sgd
from benchmarks.guards.models import CouplingFlow
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, Score, perceptron
from benchmarks.guards.training import (
    adam,
    flow_loss,
    gaussian_loss,
    laplace_loss,
    mixture_loss,
    perplexity,
)


def _gaussian(model: nn.Module, rows: Rows) -> Tensor:
    mean, log_scale = model(rows.inputs).chunk(2, dim=1)
    return (log_scale + ((rows.targets - mean) / log_scale.exp()).square() / 2).mean()


def _laplace(model: nn.Module, rows: Rows) -> Tensor:
    mean, log_scale = model(rows.inputs).chunk(2, dim=1)
    return (log_scale + (rows.targets - mean).abs() / log_scale.exp()).mean()


def _likelihood(loss: tasks.Score, rate: float, noise: float) -> Recipe:
    def rows(count: int) -> Rows:
        inputs = torch.randn(count, 3)
        spread = noise * (1 + inputs[:, 2:].abs())
        return Rows.clean(
            inputs, inputs[:, :1].tanh() * inputs[:, 1:2] + spread * torch.randn(count, 1)
        )

    def metric(model: nn.Module, rows: Rows) -> Tensor:
        return loss(model, rows).exp()

    batches = [rows(32) for _ in range(500)]
    return Recipe(
        perceptron(3, 32, 32, 2), sgd, rate, batches, rows(2000), loss, metric, warm_up=30
    )


@case()
def shrinking_variance(run: Run) -> float:
    """A Gaussian likelihood under SGD goes below zero, and sharpens until a batch throws it"""
    return _likelihood(_gaussian, 0.03, 0.05).train(run)


@case()
def shrinking_variance_hot(run: Run) -> float:
    """The same at three times the rate"""
    return _likelihood(_gaussian, 0.09, 0.05).train(run)


@case()
def shrinking_scale(run: Run) -> float:
    """The same with a Laplace likelihood and less noise"""
    return _likelihood(_laplace, 0.05, 0.02).train(run)


@case()
def shrinking_variance_adam(run: Run) -> float:
    """The Gaussian one under AdamW at a high rate"""
    return replace(_likelihood(_gaussian, 0.05, 0.02), optimizer=adamw).train(run)


def _trapezoid(
    run: Run,
    model: nn.Module,
    optimizer: Optimizer,
    parts: tuple[Rows, Rows],
    loss: Score,
    steps: tuple[int, int, int],
) -> float:
    """`steps` are those of the rate's rise, its plateau and its fall to zero."""
    (train, test), (rise, _, fall), total = parts, steps, sum(steps)

    def schedule(step: int) -> float:
        return min((step + 1) / rise, 1, (total - step) / fall)

    fit(run, model, optimizer, train.shuffled_batches(total, 50), loss, schedule)
    return evaluate(model, test, perplexity(loss))


@case()
def sharpening_gaussian(run: Run) -> float:
    """SGD with momentum learns a mean and a log-spread for targets with little noise"""
    train, test = data.arm(jitter=0.01)
    model, batches = perceptron(3, 48, 48, 4, activation=nn.SiLU), train.shuffled_batches(800)
    metric = perplexity(gaussian_loss)
    return Recipe(model, sgd, 0.035, batches, test, gaussian_loss, metric, warm_up=200).train(run)


@case()
def sharpening_laplace(run: Run) -> float:
    """SGD learns a Laplace median and log-spread, and warms up for half of the run"""
    model, parts = perceptron(3, 48, 48, 4, activation=nn.ELU), data.arm(jitter=0.02)
    return _trapezoid(run, model, sgd(model, 0.13), parts, laplace_loss, (600, 200, 400))


@case()
def sharpening_mixture(run: Run) -> float:
    """SGD with momentum fits a mixture density to two thin curves"""
    model, parts = perceptron(2, 48, 48, 9, activation=nn.LeakyReLU), data.forks(0.01)
    return _trapezoid(run, model, sgd(model, 0.04), parts, mixture_loss, (600, 150, 300))


@case()
def sharpening_flow(run: Run) -> float:
    """A normalising flow under Adam fits a very thin crescent"""
    model, parts = models.CouplingFlow(3), data.crescent(0.005)
    return _trapezoid(run, model, adam(model, 0.07), parts, flow_loss, (150, 300, 200))


@case(is_held_out=True)
def sharpening_turbine(run: Run) -> float:
    """Under SGD, a Gaussian likelihood of a turbine's output goes negative and blows up"""
    train, test = data.turbine(0.03)
    model, batches = perceptron(8, 48, 48, 4, activation=nn.SiLU), train.shuffled_batches(800, 48)
    loss = training.gaussian_loss
    return Recipe(model, sgd, 0.07, batches, test, loss, perplexity(loss), 100).train(run)


@case(is_held_out=True)
def sharpening_crescent(run: Run) -> float:
    """Under SGD, a coupling flow's loss on a thin crescent goes negative and blows up"""
    train, test = crescent(0.02)
    batches, loss = train.shuffled_batches(550, 64), training.flow_loss
    return Recipe(CouplingFlow(3), sgd, 0.02, batches, test, loss, perplexity(loss), 150).train(run)


@case(is_held_out=True)
def sharpening_small_batches(run: Run) -> float:
    """Under Adam, a Gaussian likelihood on small batches goes negative and blows up"""
    train, test = data.turbine(0.02)
    model, batches = (
        perceptron(8, 64, 64, 64, 4, activation=nn.SiLU),
        train.shuffled_batches(700, 16),
    )
    loss = training.gaussian_loss
    return Recipe(model, adam, 0.04, batches, test, loss, perplexity(loss), 300).train(run)
