"""The healthy runs from which the dying and the shifting ones are made."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from benchmarks.guards import tasks
from benchmarks.guards.loops import adamw, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows
from benchmarks.rewind.shaping import models


def _rmsprop(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.RMSprop(model.parameters(), rate, foreach=True)


def _nesterov(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=1e-4, nesterov=True)


def _adam(model: nn.Module, rate: float) -> Optimizer:
    return torch.optim.Adam(model.parameters(), rate, betas=(0.9, 0.95), fused=True)


def smoothed_entropy(model: nn.Module, rows: Rows) -> Tensor:
    """Without smoothing, the held-out loss hangs on a few sure mistakes, and so on the seed."""
    return functional.cross_entropy(model(rows.inputs), rows.targets, label_smoothing=0.05)


def conv_net() -> Recipe:
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(520, size=20)
    return Recipe(models.conv_net(False), _adam, 0.01, batches, test, smoothed_entropy)


def batch_norm_conv_net() -> Recipe:
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(480, size=20)
    return Recipe(models.conv_net(True), _nesterov, 0.04, batches, test, smoothed_entropy)


def residual_classifier() -> Recipe:
    train, test = tasks.digit_classes()
    model = models.residual_mlp(64, 10, norm=False)
    batches = train.shuffled_batches(640, size=40)
    return Recipe(model, sgd, 0.05, batches, test, smoothed_entropy, warm_up=20)


def residual_denoiser() -> Recipe:
    train, test = (
        Rows.clean(rows.inputs + 0.25 * torch.randn_like(rows.inputs), rows.inputs)
        for rows in tasks.digit_classes()
    )
    model = models.residual_mlp(64, 64, norm=True)
    batches = train.shuffled_batches(560, size=40)
    return Recipe(model, adamw, 5e-3, batches, test, tasks.squared_error, warm_up=25)


def autoencoder() -> Recipe:
    train, test = (replace(rows, targets=rows.inputs) for rows in tasks.digit_classes())
    batches = train.shuffled_batches(900, size=48)
    return Recipe(models.autoencoder(), _rmsprop, 3e-3, batches, test, tasks.squared_error)


def adamw_autoencoder() -> Recipe:
    return replace(autoencoder(), optimizer=adamw, rate=8e-3)


def row_gru() -> Recipe:
    """The task is to predict each row of a digit's pixels from the rows above it."""
    pictures = (rows.inputs.unflatten(1, (8, 8)) for rows in tasks.digit_classes())
    train, test = (Rows.clean(picture[:, :-1], picture[:, 1:]) for picture in pictures)
    model = models.Recurrent(nn.Identity(), nn.GRU(8, 32, batch_first=True), 8)
    batches = train.shuffled_batches(450, size=28)
    return Recipe(model, _adam, 0.02, batches, test, tasks.squared_error)


def character_lstm() -> Recipe:
    train, test = tasks.passages(16)
    batches = train.shuffled_batches(420, size=12)
    return Recipe(models.character_lstm(), _rmsprop, 0.01, batches, test, warm_up=10)


def character_mlp() -> Recipe:
    """The task is to predict a character from the four before it."""
    train, test = (replace(rows, targets=rows.targets[:, -1:]) for rows in tasks.passages(4))
    model = nn.Sequential(
        nn.Embedding(tasks.CHARACTERS, 24),
        nn.Flatten(),
        tasks.perceptron(4 * 24, 64, tasks.CHARACTERS),
        nn.Unflatten(1, (1, -1)),
    )
    return Recipe(model, adamw, 8e-3, train.shuffled_batches(750, size=64), test)


def row_lstm() -> Recipe:
    def last_output(model: nn.Module, rows: Rows) -> Tensor:
        return functional.cross_entropy(
            model(rows.inputs)[:, -1], rows.targets, label_smoothing=0.05
        )

    train, test = tasks.digit_classes()
    model = models.Recurrent(nn.Unflatten(1, (8, 8)), nn.LSTM(8, 40, batch_first=True), 10)
    batches = train.shuffled_batches(680, size=24)
    return Recipe(model, _rmsprop, 0.01, batches, test, last_output, warm_up=10)


def encoder() -> Recipe:
    train, test = tasks.digit_classes()
    batches = train.shuffled_batches(460, size=20)
    return Recipe(models.Encoder(), adamw, 0.01, batches, test, smoothed_entropy, warm_up=40)
