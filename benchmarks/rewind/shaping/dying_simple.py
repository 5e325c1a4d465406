"""Dying runs of perceptrons and one small transformer."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.guards import recipes, tasks
from benchmarks.guards.loops import adamw, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron
from benchmarks.rewind.mishaps import Dying, batches_changed, flip_bit, rate_times, struck


def _classifier() -> Recipe:
    train, test = tasks.digit_classes()
    model = perceptron(64, 48, 48, 10)
    return Recipe(model, sgd, 0.06, train.shuffled_batches(700), test, metric=tasks.percent_wrong)


def _inpainter() -> Recipe:
    train, test = tasks.digit_halves()
    model = perceptron(32, 80, 80, 32)
    return Recipe(model, adamw, 4e-3, train.shuffled_batches(700), test, tasks.squared_error)


def _sgd_inpainter() -> Recipe:
    return replace(_inpainter(), optimizer=sgd, rate=0.5)


def _regressor() -> Recipe:
    train, test = tasks.digit_values()
    model = perceptron(64, 48, 48, 1, norm=True)
    return Recipe(model, adamw, 6e-3, train.shuffled_batches(700), test, tasks.squared_error)


def _plain_transformer() -> Recipe:
    return recipes.transformer(norm=False)


def _matrix(model: nn.Module, index: int = 1) -> Tensor:
    return [weight for weight in model.parameters() if weight.ndim == 2][index]


def _flip_moment(model: nn.Module, optimizer: Optimizer) -> None:
    state = optimizer.state[_matrix(model)]
    flip_bit(state["exp_avg" if "exp_avg" in state else "momentum_buffer"])


def _lose_variance(model: nn.Module, optimizer: Optimizer) -> None:
    optimizer.state[_matrix(model)]["exp_avg_sq"][2, 3] = math.nan


def _scaled_targets(rows: Rows) -> Rows:
    return replace(rows, targets=rows.targets * 100)


def _shuffled_targets(rows: Rows) -> Rows:
    return replace(rows, targets=rows.targets[torch.randperm(len(rows))])


def _raw_inputs(rows: Rows) -> Rows:
    return replace(rows, inputs=rows.inputs * 255)


DYING = {
    "hot_transformer": Dying(
        "A transformer with no LayerNorm has 15 times its rate",
        _plain_transformer,
        rate_times(lambda step: 15),
    ),
    "hot_layer_norm": Dying(
        "A transformer with LayerNorm has 100 times its rate",
        recipes.transformer,
        rate_times(lambda step: 100),
    ),
    "hot_sgd": Dying("SGD has 30 times its rate", _classifier, rate_times(lambda step: 30)),
    "hot_adamw": Dying("AdamW has 100 times its rate", _inpainter, rate_times(lambda step: 100)),
    "rate_jump": Dying(
        "AdamW's rate jumps 200-fold in mid-run",
        _inpainter,
        rate_times(lambda step: 200 if step >= 330 else 1),
    ),
    "rate_glitch": Dying(
        "SGD's rate is 300 times too high for five steps",
        _classifier,
        rate_times(lambda step: 300 if 400 <= step < 405 else 1),
    ),
    "rate_creep": Dying(
        "SGD's rate grows by 1% a step", _classifier, rate_times(lambda step: 1.01**step)
    ),
    "rate_creep_norm": Dying(
        "AdamW's rate grows by 1.5% a step, with BatchNorm",
        _regressor,
        rate_times(lambda step: 1.015**step),
    ),
    "weight_bit": Dying(
        "A bit flips in a transformer's weight",
        recipes.transformer,
        struck(170, lambda model, _: flip_bit(_matrix(model, 3))),
    ),
    "moment_bit": Dying("A bit flips in AdamW's moment", _regressor, struck(380, _flip_moment)),
    "momentum_bit": Dying("A bit flips in SGD's momentum", _classifier, struck(290, _flip_moment)),
    "nan_variance": Dying("AdamW's variance gets a NaN", _inpainter, struck(520, _lose_variance)),
    "wiped_layer": Dying(
        "Two layers are zeroed, as by a failed copy",
        _classifier,
        struck(450, lambda model, _: [weight.data.zero_() for weight in model[2:].parameters()]),
    ),
    "scaled_shard": Dying(
        "80 late batches have targets 100 times too large",
        _inpainter,
        batches_changed(range(540, 620), _scaled_targets),
    ),
    "scaled_shard_sgd": Dying(
        "The same under SGD", _sgd_inpainter, batches_changed(range(540, 620), _scaled_targets)
    ),
    "raw_shard": Dying(
        "60 batches have inputs of 0 to 255",
        _classifier,
        batches_changed(range(480, 540), _raw_inputs),
    ),
    "shuffled_shard": Dying(
        "120 late batches have their labels out of step",
        _classifier,
        batches_changed(range(540, 660), _shuffled_targets),
    ),
}
