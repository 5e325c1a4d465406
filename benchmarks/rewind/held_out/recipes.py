"""The healthy runs from which the dying and the shifting ones are made."""

import torch
from torch import nn

from benchmarks.guards.loops import adamw, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted import data, models
from benchmarks.guards.scenarios.assorted.training import adam, nesterov, using
from benchmarks.guards.tasks import Rows, perceptron, squared_error
from benchmarks.rewind.held_out.transformers import ParallelDecoder, PatchEncoder


@data.fixed
def _echoes() -> tuple[Rows, Rows]:
    """Text in which a symbol nearly always follows from the one three places before it."""
    text, successor = torch.randint(data.SYMBOLS, (6000, 17)), torch.randperm(data.SYMBOLS)
    for place in range(3, 17):
        is_echo = torch.rand(len(text)) < 0.95
        text[:, place] = successor[text[:, place - 3]].where(is_echo, text[:, place])
    return data.parts(text[:, :-1], text[:, 1:], 400)


def post_norm(warm_up: int = 1) -> Recipe:
    train, test = data.chain_text()
    model = models.Transformer(data.SYMBOLS, depth=3, norm_first=False)
    return Recipe(model, adamw, 8e-3, train.shuffled_batches(300, 12), test, warm_up=warm_up)


def pre_norm(warm_up: int) -> Recipe:
    train, test = _echoes()
    model = models.Transformer(data.SYMBOLS, depth=2, norm_first=True)
    optimizer = using(torch.optim.AdamW, betas=(0.9, 0.95), fused=True)
    return Recipe(model, optimizer, 6e-3, train.shuffled_batches(400, 10), test, warm_up=warm_up)


def parallel_decoder() -> Recipe:
    train, test = _echoes()
    model = ParallelDecoder(data.SYMBOLS)
    return Recipe(model, adamw, 8e-3, train.shuffled_batches(450, 10), test, warm_up=120)


def patch_encoder() -> Recipe:
    train, test = data.gratings()
    return Recipe(PatchEncoder(6), adamw, 3e-3, train.shuffled_batches(450, 24), test, warm_up=40)


def gratings() -> Recipe:
    train, test = data.gratings()
    model = models.image_net(norm=False)
    return Recipe(model, adamw, 6e-3, train.shuffled_batches(800), test, warm_up=20)


def arm() -> Recipe:
    train, test = data.arm()
    model = perceptron(3, 64, 64, 64, 2)
    return Recipe(model, sgd, 0.05, train.shuffled_batches(1400), test, squared_error)


def kiln() -> Recipe:
    train, test = data.kiln()
    model = perceptron(10, 64, 64, 1, activation=nn.GELU)
    return Recipe(model, adam, 5e-3, train.shuffled_batches(1200, 48), test, squared_error)


def spring() -> Recipe:
    train, test = data.spring(20)
    model = models.Recurrent(nn.LSTM(1, 20), 1)
    return Recipe(model, adam, 0.01, train.shuffled_batches(750, 20), test, squared_error)


def grades() -> Recipe:
    train, test = data.grades()
    model = perceptron(14, 64, 64, 5).insert(1, nn.LayerNorm(64))
    return Recipe(model, nesterov, 0.04, train.shuffled_batches(1100, 48), test)


def spirals() -> Recipe:
    train, test = data.spirals()
    model, rmsprop = perceptron(2, 48, 48, 4), using(torch.optim.RMSprop, momentum=0.5)
    return Recipe(model, rmsprop, 3e-3, train.shuffled_batches(1000, 64), test)
