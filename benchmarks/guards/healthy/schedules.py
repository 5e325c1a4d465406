"""Healthy runs whose rate or batch size follows a schedule."""

import math

import torch
from torch import nn
from torch.optim import lr_scheduler

from benchmarks.guards import data, models, tasks
from benchmarks.guards.case import case
from benchmarks.guards.data import SYMBOLS, chain_text
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, cosine, evaluate, fit, plain_sgd, sgd
from benchmarks.guards.models import pulse_net
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import perceptron, squared_error
from benchmarks.guards.training import (
    adam,
    mixture_loss,
    nesterov,
    perplexity,
    root_squared_error,
    using,
)


@case()
def one_cycle(run: Run) -> float:
    """One short cycle of SGD through BatchNorm, up to a rate of 1"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 64, 64, 10, norm=True)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4, nesterov=True)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=100, pct_start=0.2)
    step = run.guarded(model, optimizer)
    for rows in train.shuffled_batches(100, size=128):
        step(tasks.cross_entropy(model, rows))
        scheduler.step()
    return evaluate(model, test)


@case()
def warm_restarts(run: Run) -> float:
    """SGD whose rate jumps back from zero to its peak every 100 steps"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 64, 64, 10)
    optimizer = sgd(model, 0.15)
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)
    step = run.guarded(model, optimizer)
    for rows in train.shuffled_batches(400):
        step(tasks.cross_entropy(model, rows))
        scheduler.step()
    return evaluate(model, test)


@case()
def warm_up_from_zero(run: Run) -> float:
    """SGD warms up from a rate of zero and small weights, so the gradient grows for a long time"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 64, 64, 10)
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
    batches = train.shuffled_batches(350, size=64)
    fit(run, model, sgd(model, 0.2), batches, schedule=lambda n: min(n / 150, (350 - n) / 200))
    return evaluate(model, test)


@case()
def spiral_arms(run: Run) -> float:
    """Nesterov SGD on four spirals, with the rate cut tenfold twice"""
    train, test = data.spirals()
    model = perceptron(2, 64, 64, 4)

    def schedule(step: int) -> float:
        return 0.1 ** ((step >= 500) + (step >= 750))

    fit(run, model, nesterov(model, 0.1), train.shuffled_batches(900, 64), schedule=schedule)
    return evaluate(model, test)


@case()
def forked_density(run: Run) -> float:
    """A mixture density net, whose loss goes negative, under Adam with two restarts"""
    train, test = data.forks()
    model = perceptron(2, 48, 9, activation=nn.Tanh)

    def schedule(step: int) -> float:
        return (1 + math.cos(math.pi * (step % 300) / 300)) / 2

    fit(run, model, adam(model, 0.012), train.shuffled_batches(900, 64), mixture_loss, schedule)
    return evaluate(model, test, perplexity(mixture_loss))


@case(is_held_out=True)
def minerals_step_decay(run: Run) -> float:
    """SGD without momentum sorts minerals, with two tenfold cuts of the rate"""
    train, test = data.minerals()
    model, batches = perceptron(16, 72, 6), train.shuffled_batches(1500, 24)
    optimizer = plain_sgd(model, 0.3)
    fit(run, model, optimizer, batches, schedule=lambda i: 0.1 ** ((i >= 900) + (i >= 1300)))
    return evaluate(model, test)


@case(is_held_out=True)
def turbine_warm_restarts(run: Run) -> float:
    """AdamW predicts a turbine's output, with three cosine cycles"""
    train, test = data.turbine()
    model, decay = perceptron(8, 56, 56, 2, activation=nn.SiLU), cosine(350)
    batches = train.shuffled_batches(1050, 48)
    fit(run, model, adamw(model, 0.012), batches, squared_error, lambda i: decay(i % 350))
    return evaluate(model, test, root_squared_error)


@case(is_held_out=True)
def pulses_one_cycle(run: Run) -> float:
    """A conv net with batch norm sorts pulses, under Nesterov SGD with a long warm-up"""
    train, test = data.pulses()
    batches = train.shuffled_batches(350, 32)
    return Recipe(pulse_net(norm=True), nesterov, 0.12, batches, test, warm_up=100).train(run)


@case(is_held_out=True)
def transformer_growing_batches(run: Run) -> float:
    """A transformer under AdamW models text, with batches that grow from 4 rows to 32"""
    train, test = chain_text(12)
    model = models.Transformer(SYMBOLS, depth=1, norm_first=True, length=12)
    batches = [rows for size in (4, 12, 32) for rows in train.shuffled_batches(80, size)]
    optimizer = using(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    return Recipe(model, optimizer, 0.012, batches, test, warm_up=25).train(run)
