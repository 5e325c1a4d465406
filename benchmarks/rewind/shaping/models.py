"""Small networks of several families."""

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.guards.tasks import CHARACTERS, perceptron


def conv_net(norm: bool) -> nn.Sequential:
    make_norm = nn.BatchNorm2d if norm else nn.Identity
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 8, 3),
        make_norm(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        make_norm(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 3 * 3, 10),
    )


class Residual(nn.Module):
    def __init__(self, width: int, norm: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width) if norm else nn.Identity()
        self.branch = perceptron(width, width, width, activation=nn.GELU)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.branch(self.norm(hidden))


def residual_mlp(inputs: int, outputs: int, norm: bool, width: int = 40) -> nn.Sequential:
    blocks = (Residual(width, norm) for _ in range(3))
    return nn.Sequential(nn.Linear(inputs, width), *blocks, nn.Linear(width, outputs))


def autoencoder() -> nn.Sequential:
    return nn.Sequential(
        perceptron(64, 56, 16, activation=nn.SiLU), perceptron(16, 56, 64, activation=nn.SiLU)
    )


class Recurrent(nn.Module):
    """Gives an output at each position of a sequence."""

    def __init__(self, reader: nn.Module, recurrence: nn.RNNBase, outputs: int) -> None:
        super().__init__()
        self.reader = reader
        self.recurrence = recurrence
        self.head = nn.Linear(recurrence.hidden_size, outputs)

    def forward(self, sequence: Tensor) -> Tensor:
        return self.head(self.recurrence(self.reader(sequence))[0])


def character_lstm() -> Recurrent:
    return Recurrent(nn.Embedding(CHARACTERS, 16), nn.LSTM(16, 48, batch_first=True), CHARACTERS)


class Encoder(nn.Module):
    """A transformer that classifies a digit from its eight rows of pixels."""

    def __init__(self, layers: int = 1, norm_first: bool = False, width: int = 24) -> None:
        super().__init__()
        self.embedding = nn.Linear(8, width)
        self.position = nn.Parameter(torch.randn(8, width) / 2)
        layer = partial(
            nn.TransformerEncoderLayer, dropout=0, batch_first=True, norm_first=norm_first
        )
        self.layers = nn.Sequential(*(layer(width, 2, 2 * width) for _ in range(layers)))
        self.head = nn.Linear(width, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        tokens = self.embedding(pixels.unflatten(1, (8, 8))) + self.position
        return self.head(self.layers(tokens).mean(dim=1))
