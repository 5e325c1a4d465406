"""Small models and data for the programs."""

from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

STEPS = 40


def classes(steps: int = STEPS, size: int = 8) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(steps):
        x = torch.randn(size, 6)
        yield x, x[:, :3].argmax(1)


def values(steps: int = STEPS, size: int = 8) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(steps):
        x = torch.randn(size, 6)
        yield x, x[:, 0] - x[:, 1]


def mlp(outputs: int = 3, inputs: int = 6, **ending: nn.Module) -> nn.Sequential:
    body = OrderedDict(body=nn.Linear(inputs, 12), act=nn.Tanh(), head=nn.Linear(12, outputs))
    return nn.Sequential(body | ending)


def regularised(outputs: int = 3) -> nn.Sequential:
    layers = OrderedDict(body=nn.Linear(6, 12), norm=nn.BatchNorm1d(12), act=nn.ReLU())
    return nn.Sequential(layers | {"drop": nn.Dropout(0.1), "head": nn.Linear(12, outputs)})


def adam(model: nn.Module, lr: float = 0.01) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), lr)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """As most programs do, which is without showing the optimizer the loss."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def validate(model: nn.Module) -> None:
    model.eval()
    with torch.no_grad():
        model(torch.randn(8, 6))
