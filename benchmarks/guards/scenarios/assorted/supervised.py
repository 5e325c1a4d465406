"""Healthy supervised runs, under the schedules that people use."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import adamw, cosine, evaluate, fit
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted import data, models
from benchmarks.guards.scenarios.assorted.training import (
    adam,
    mixture_loss,
    nesterov,
    perplexity,
    root_squared_error,
    using,
)
from benchmarks.guards.tasks import Rows, cross_entropy, perceptron, squared_error


def spiral_arms(run: Run) -> float:
    """Nesterov SGD on four spirals, with the rate cut tenfold twice"""
    train, test = data.spirals()
    model = perceptron(2, 64, 64, 4)

    def schedule(step: int) -> float:
        return 0.1 ** ((step >= 500) + (step >= 750))

    fit(run, model, nesterov(model, 0.1), train.shuffled_batches(900, 64), schedule=schedule)
    return evaluate(model, test)


def striped_images(run: Run) -> float:
    """A conv net with GroupNorm under AdamW, with a warm-up and label smoothing"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return functional.cross_entropy(model(rows.inputs), rows.targets, label_smoothing=0.05)

    train, test = data.gratings()
    model, batches = models.image_net(norm=True), train.shuffled_batches(450)
    return Recipe(model, adamw, 8e-3, batches, test, loss, cross_entropy, warm_up=60).train(run)


def arm_position(run: Run) -> float:
    """RAdam on a Huber loss, with dropout, for the tip of a robot's arm"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return functional.huber_loss(model(rows.inputs), rows.targets, delta=0.2)

    train, test = data.arm()
    model = perceptron(3, 64, 64, 2, activation=nn.SiLU).insert(2, nn.Dropout(0.02))
    radam, batches = using(torch.optim.RAdam), train.shuffled_batches(700, 48)
    return Recipe(model, radam, 0.03, batches, test, loss, root_squared_error).train(run)


def next_symbol(run: Run) -> float:
    """A post-LN language model under AdamW, which adds up two micro-batches a step"""
    train, test = data.chain_text()
    model = models.Transformer(data.SYMBOLS, depth=1, norm_first=False)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    step = run.guarded(model, optimizer)
    for index, rows in enumerate(train.shuffled_batches(170, 16)):
        optimizer.param_groups[0]["lr"] = 0.02 * min((index + 1) / 20, (170 - index) / 150)
        optimizer.zero_grad()
        losses = [cross_entropy(model, half) / 2 for half in (rows[:8], rows[8:])]
        for loss in losses:
            loss.backward()
        step.after_backward(losses[0] + losses[1])
    return evaluate(model, test)


def ticket_topics(run: Run) -> float:
    """Adadelta at a constant rate on bags of words, most of which are rare"""
    train, test = data.tickets()
    model = nn.Sequential(nn.EmbeddingBag(data.WORDS, 24), nn.Linear(24, 8))
    nn.init.normal_(model[0].weight, std=0.1)
    adadelta, batches = using(torch.optim.Adadelta), train.shuffled_batches(1000)
    return Recipe(model, adadelta, 3.0, batches, test, decays=False).train(run)


def forked_density(run: Run) -> float:
    """A mixture density net, whose loss goes negative, under Adam with two restarts"""
    train, test = data.forks()
    model = perceptron(2, 48, 9, activation=nn.Tanh)

    def schedule(step: int) -> float:
        return (1 + math.cos(math.pi * (step % 300) / 300)) / 2

    fit(run, model, adam(model, 0.012), train.shuffled_batches(900, 64), mixture_loss, schedule)
    return evaluate(model, test, perplexity(mixture_loss))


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


def lengthening_sums(run: Run) -> float:
    """An LSTM under RMSprop adds marked values, in sequences of 3, then 7, then 16"""
    stages = ((3, 150), (7, 120), (16, 230))
    batches = [b for n, steps in stages for b in data.marked_sums(n)[0].shuffled_batches(steps)]
    model = models.Recurrent(nn.LSTM(2, 16), 1, last_only=True)
    optimizer = torch.optim.RMSprop(model.parameters(), 0.012)
    fit(run, model, optimizer, batches, squared_error, cosine(len(batches)))
    return evaluate(model, data.marked_sums(16)[1], root_squared_error)


HEALTHY: tuple[Scenario, ...] = (
    spiral_arms,
    striped_images,
    arm_position,
    next_symbol,
    ticket_topics,
    forked_density,
    thawed_from_the_top,
    lengthening_sums,
)
