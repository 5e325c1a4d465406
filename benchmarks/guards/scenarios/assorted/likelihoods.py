"""Likelihoods that sharpen until the loss is negative, and then blow up. The data is clean."""

from torch import nn
from torch.optim import Optimizer

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import evaluate, fit, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted import data, models
from benchmarks.guards.scenarios.assorted.training import (
    adam,
    flow_loss,
    gaussian_loss,
    laplace_loss,
    mixture_loss,
    perplexity,
)
from benchmarks.guards.tasks import Rows, Score, perceptron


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


def sharpening_gaussian(run: Run) -> float:
    """SGD with momentum learns a mean and a log-spread for targets with little noise"""
    train, test = data.arm(jitter=0.01)
    model, batches = perceptron(3, 48, 48, 4, activation=nn.SiLU), train.shuffled_batches(800)
    metric = perplexity(gaussian_loss)
    return Recipe(model, sgd, 0.035, batches, test, gaussian_loss, metric, warm_up=200).train(run)


def sharpening_laplace(run: Run) -> float:
    """SGD learns a Laplace median and log-spread, and warms up for half of the run"""
    model, parts = perceptron(3, 48, 48, 4, activation=nn.ELU), data.arm(jitter=0.02)
    return _trapezoid(run, model, sgd(model, 0.13), parts, laplace_loss, (600, 200, 400))


def sharpening_mixture(run: Run) -> float:
    """SGD with momentum fits a mixture density to two thin curves"""
    model, parts = perceptron(2, 48, 48, 9, activation=nn.LeakyReLU), data.forks(0.01)
    return _trapezoid(run, model, sgd(model, 0.04), parts, mixture_loss, (600, 150, 300))


def sharpening_flow(run: Run) -> float:
    """A normalising flow under Adam fits a very thin crescent"""
    model, parts = models.CouplingFlow(3), data.crescent(0.005)
    return _trapezoid(run, model, adam(model, 0.07), parts, flow_loss, (150, 300, 200))


FAULTY: dict[Scenario, Scenario | None] = dict.fromkeys(
    (sharpening_gaussian, sharpening_laplace, sharpening_mixture, sharpening_flow)
)
