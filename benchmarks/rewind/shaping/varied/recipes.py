"""The healthy runs from which the dying and the shifting ones are made."""

import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.guards import tasks
from benchmarks.guards.loops import adamw, plain_sgd, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import perceptron, squared_error
from benchmarks.rewind.shaping.recipes import smoothed_entropy
from benchmarks.rewind.shaping.varied import data, models
from benchmarks.rewind.shaping.varied.schedules import inverse_root, linear, staircase, trapezoid


def _nadam(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.NAdam(model.parameters(), rate)


def _adamax(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.Adamax(model.parameters(), rate)


def _adagrad(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.Adagrad(model.parameters(), rate)


def _amsgrad(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.Adam(model.parameters(), rate, amsgrad=True, fused=True)


def _decaying_adamw(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.AdamW(model.parameters(), rate, (0.9, 0.98), weight_decay=0.1, fused=True)


def plant() -> Recipe:
    train, test = data.plant()
    model = perceptron(12, 56, 56, 4, activation=nn.GELU)
    return staircase(Recipe(model, sgd, 0.15, train.shuffled_batches(1100), test, squared_error))


def tanh_plant() -> Recipe:
    train, test = data.plant(1)
    model = perceptron(12, 40, 4, activation=nn.Tanh)
    return linear(Recipe(model, plain_sgd, 0.7, train.shuffled_batches(1600), test, squared_error))


def clusters() -> Recipe:
    train, test = data.clusters()
    batches = train.shuffled_batches(600, size=48)
    return trapezoid(Recipe(models.gated_mlp(16, 8), _decaying_adamw, 8e-3, batches, test))


def batch_norm_clusters() -> Recipe:
    train, test = data.clusters(1)
    model = perceptron(16, 72, 72, 8, norm=True)
    return linear(Recipe(model, _adamax, 0.05, train.shuffled_batches(660, size=64), test))


def forecaster() -> Recipe:
    train, test = data.waves()
    batches = train.shuffled_batches(780, size=36)
    return linear(Recipe(models.temporal_conv_net(), _nadam, 0.01, batches, test, squared_error))


def recommender() -> Recipe:
    train, test = data.ratings()
    model = models.Factors(data.USERS + data.ITEMS)
    return Recipe(model, sgd, 0.3, train.shuffled_batches(1300, size=96), test, squared_error)


def terrain() -> Recipe:
    train, test = data.terrain()
    batches = train.shuffled_batches(1200, size=64)
    model = perceptron(2, 48, 48, 48, 1)
    return trapezoid(Recipe(model, _amsgrad, 0.01, batches, test, squared_error, warm_up=50))


def decoder() -> Recipe:
    train, test = data.sentences()
    batches = train.shuffled_batches(440, size=12)
    model = models.Decoder(data.TOKENS)
    return inverse_root(Recipe(model, _decaying_adamw, 0.01, batches, test, warm_up=35))


def deep_set() -> Recipe:
    train, test = data.point_clouds()
    batches = train.shuffled_batches(950, size=24)
    return Recipe(models.DeepSet(), adamw, 0.05, batches, test, squared_error, warm_up=15)


def digits() -> Recipe:
    train, test = tasks.digit_classes()
    model = perceptron(64, 96, 40, 10, activation=nn.LeakyReLU)
    batches = train.shuffled_batches(850, size=44)
    return Recipe(model, _adagrad, 0.05, batches, test, smoothed_entropy, decays=False)
