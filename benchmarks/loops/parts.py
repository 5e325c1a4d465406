"""Small models and data for the programs."""

from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STEPS = 40
# A mistaken program ends this many steps after its mistake begins.
ALLOWED_STEPS = 20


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


def from_onset(data, onset=0):
    """Each batch, after whether the mistake has begun."""
    return ((step >= onset, *batch) for step, batch in enumerate(data(onset + ALLOWED_STEPS)))


class TwoLayers(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.last, self._forward = nn.Linear(6, 6), nn.Linear(6, 3), forward

    def forward(self, x):
        return self._forward(self, x)


def classify(wrap, model, criterion=F.cross_entropy, steps=STEPS):
    optimizer = wrap(adam(model), model)
    for x, y in classes(steps):
        descend(optimizer, criterion(model(x), y))


def classify_briefly(wrap, model, criterion=F.cross_entropy):
    classify(wrap, model, criterion, ALLOWED_STEPS)
