"""Three small networks, each with a task that it can learn."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

CLASSES = 4


class Task(NamedTuple):
    model: nn.Module
    draw: Callable[[], tuple[Tensor, Tensor]]
    layers: tuple[str, ...]  # an early one, a middle one and the last

    def loss(self, input_scale: float = 1.0) -> Tensor:
        inputs, labels = self.draw()
        labels = torch.where(torch.rand(len(labels)) < 0.1, labels.roll(1), labels)
        return nn.functional.cross_entropy(self.model(input_scale * inputs), labels)


def mlp() -> Task:
    def draw() -> tuple[Tensor, Tensor]:
        inputs = torch.randn(64, 24)
        return inputs, inputs[:, :CLASSES].argmax(1)

    hidden = [part for _ in range(4) for part in (nn.Linear(24, 24), nn.ReLU())]
    return Task(nn.Sequential(*hidden, nn.Linear(24, CLASSES)), draw, ("0", "4", "8"))


def convolutional() -> Task:
    def draw() -> tuple[Tensor, Tensor]:
        inputs = torch.randn(32, CLASSES, 12)
        return inputs, inputs.mean(2).argmax(1)

    blocks = [
        part
        for width in (CLASSES, 12, 12)
        for part in (nn.Conv1d(width, 12, 3, padding=1), nn.BatchNorm1d(12), nn.GELU())
    ]
    head = (nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(12, CLASSES))
    return Task(nn.Sequential(*blocks, *head), draw, ("0", "4", "11"))


def transformer() -> Task:
    def draw() -> tuple[Tensor, Tensor]:
        inputs = torch.randn(32, 4, 8)
        return inputs, inputs[:, :, :CLASSES].sum(1).argmax(1)

    blocks = [
        nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, norm_first=True)
        for _ in range(2)
    ]
    model = nn.Sequential(nn.Linear(8, 16), *blocks, nn.Flatten(), nn.Linear(64, CLASSES))
    return Task(model, draw, ("0", "1.linear2", "4"))


NETWORKS = (mlp, convolutional, transformer)
