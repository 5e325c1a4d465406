"""Small models of the usual families."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards.tasks import perceptron


def image_net(norm: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.GroupNorm(2, 8) if norm else nn.Identity(),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64, 6),
    )


class Transformer(nn.Module):
    """A causal stack of torch's own encoder layers."""

    def __init__(self, symbols: int, *, depth: int, norm_first: bool, length: int = 16) -> None:
        super().__init__()
        self.tokens = nn.Embedding(symbols, 32)
        self.places = nn.Parameter(torch.randn(length, 32))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 4, 48, 0, batch_first=True, norm_first=norm_first)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(32) if norm_first else nn.Identity()
        self.head = nn.Linear(32, symbols)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.tokens(text) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1])
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


class Recurrent(nn.Module):
    """A recurrence with a linear head, on every state or only on the last."""

    def __init__(self, cell: nn.RNNBase, outputs: int, *, last_only: bool = False) -> None:
        super().__init__()
        self.cell = cell
        self.head = nn.Linear(cell.hidden_size, outputs)
        self.last_only = last_only

    def forward(self, sequences: Tensor) -> Tensor:
        states = self.cell(sequences.transpose(0, 1))[0].transpose(0, 1)
        return self.head(states[:, -1] if self.last_only else states)


class TwoTowers(nn.Module):
    """Scores every pair of views, with a learned temperature."""

    def __init__(self) -> None:
        super().__init__()
        self.first = perceptron(20, 48, 12, activation=nn.GELU)
        self.second = perceptron(12, 48, 12, activation=nn.GELU)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        keys = functional.normalize(self.second(second))
        return self.log_scale.exp() * functional.normalize(self.first(first)) @ keys.T


class CouplingFlow(nn.Module):
    """Affine couplings in the plane. It returns each point's negative log-likelihood."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.couplings = nn.ModuleList(
            perceptron(1, 24, 2, activation=nn.SiLU) for _ in range(depth)
        )

    def forward(self, points: Tensor) -> Tensor:
        kept, moved = points.chunk(2, dim=1)
        log_volume = torch.zeros_like(kept)
        for coupling in self.couplings:
            shift, log_scale = coupling(kept).chunk(2, dim=1)
            kept, moved = (moved - shift) * log_scale.exp(), kept
            log_volume = log_volume + log_scale
        return (kept.square() + moved.square()) / 2 + math.log(2 * math.pi) - log_volume
