"""Healthy runs in which inputs of very different sizes share BatchNorm layers."""

import torch
from torch import nn

from benchmarks.guards import tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, cosine, evaluate, fit, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron


def _from_scanner(rows: Rows) -> Rows:
    """Raw units, and transposed, so that the first source cannot stand in for this one."""
    return Rows.clean(255 * rows.inputs.view(-1, 8, 8).mT.flatten(1), rows.targets)


def _mixed_sources(run: Run, period: int) -> float:
    train, test = tasks.digit_classes()
    batches = [
        _from_scanner(rows) if index % period == period - 1 else rows
        for index, rows in enumerate(train.shuffled_batches(320))
    ]
    model = perceptron(64, 64, 10, norm=True)
    fit(run, model, adamw(model, 0.01), batches, schedule=cosine(320))
    # Mixed running statistics suit neither source, so each is normalised by its own, as in AdaBN.
    with torch.no_grad():
        return sum(tasks.cross_entropy(model, r).item() for r in (test, _from_scanner(test))) / 2


@case()
def alternating_domains(run: Run) -> float:
    """Every second batch is from a source in raw units, through the same BatchNorm"""
    return _mixed_sources(run, period=2)


@case()
def occasional_domain(run: Run) -> float:
    """The same every 40th batch, by when the running statistics have all but forgotten it"""
    return _mixed_sources(run, period=40)


@case()
def domain_switch(run: Run) -> float:
    """The last 70 steps fine-tune on the source in raw units, which is then run in `eval()`"""
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(250) + _from_scanner(train).shuffled_batches(70)
    model = perceptron(64, 64, 10, norm=True)
    fit(run, model, sgd(model, 0.03), batches)
    return evaluate(model, _from_scanner(test))


def _traces(count: int, quake_share: float) -> Rows:
    """Noisy waves of six frequencies, of which the lowest two occur only in quakes."""
    is_quake = torch.rand(count) < quake_share
    kinds = torch.where(is_quake, torch.randint(2, (count,)), torch.randint(2, 6, (count,)))
    angles = (kinds[:, None] + 1) * torch.arange(32) * torch.pi / 16 + torch.randn(count, 1) / 2
    waves = angles.sin() + torch.randn(count, 32)
    return Rows.clean(waves * torch.where(is_quake, 40, 1)[:, None], kinds)


@case()
def earthquakes(run: Run) -> float:
    """1 trace in 300 is a quake of 40 times the amplitude, to be classified through BatchNorm"""
    batches = _traces(260 * 32, 1 / 300).shuffled_batches(260)
    model = perceptron(32, 48, 6, norm=True)
    fit(run, model, sgd(model, 0.05), batches, schedule=cosine(260))
    return evaluate(model, _traces(1500, 1 / 3), tasks.percent_wrong)


def _calls(count: int, is_noisy: bool) -> Rows:
    """Ten tones, in a studio or on a line that shifts them and adds hum and hiss."""
    tones = torch.randint(10, (count,))
    spectra = 3 * nn.functional.one_hot(tones + 10 * is_noisy, 20) + torch.randn(count, 20) / 2
    if is_noisy:
        spectra = 3 * (spectra + torch.randn(count, 20) / 2) + 8 * torch.randn(count, 1)
    return Rows.clean(spectra, tones)


@case()
def noisy_line(run: Run) -> float:
    """From step 80, a random 10% of batches are from a loud, noisy line that shares BatchNorm"""
    noisy = (torch.rand(250) < 0.1) & (torch.arange(250) >= 80)
    batches = [_calls(32, is_noisy) for is_noisy in noisy.tolist()]
    model = perceptron(20, 48, 10, norm=True)
    held_out = _calls(1000, is_noisy=True)
    return Recipe(model, sgd, 0.05, batches, held_out, metric=tasks.percent_wrong).train(run)
