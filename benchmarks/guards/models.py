"""Small models of the usual families."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards.tasks import CHARACTERS, perceptron

_WIDTH = 32  # of ParallelDecoder and PatchEncoder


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


class SequenceReader(nn.Module):
    """Gives an output at each position of a sequence."""

    def __init__(self, reader: nn.Module, recurrence: nn.RNNBase, outputs: int) -> None:
        super().__init__()
        self.reader = reader
        self.recurrence = recurrence
        self.head = nn.Linear(recurrence.hidden_size, outputs)

    def forward(self, sequence: Tensor) -> Tensor:
        return self.head(self.recurrence(self.reader(sequence))[0])


def character_lstm() -> SequenceReader:
    return SequenceReader(
        nn.Embedding(CHARACTERS, 16), nn.LSTM(16, 48, batch_first=True), CHARACTERS
    )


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


class Gated(nn.Module):
    """A pre-norm SwiGLU block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, value = self.up(self.norm(hidden)).chunk(2, dim=-1)
        return hidden + self.down(functional.silu(gate) * value)


def gated_mlp(inputs: int, outputs: int, width: int = 40) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width), Gated(width), Gated(width), nn.Linear(width, outputs)
    )


def temporal_conv_net() -> nn.Sequential:
    return nn.Sequential(
        nn.Unflatten(1, (1, 24)),
        nn.Conv1d(1, 12, 6, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        *perceptron(12 * 10, 48, 4),
    )


class Factors(nn.Module):
    """Scores a pair of ids by the dot product of their embeddings."""

    def __init__(self, ids: int, rank: int = 6) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ids, rank)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        first, second = self.embedding(pairs).unbind(dim=1)
        return (first * second).sum(dim=1, keepdim=True)


class DeepSet(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.each = perceptron(3, width, width)
        self.pooled = perceptron(width, width, 3)

    def forward(self, points: Tensor) -> Tensor:
        return self.pooled(self.each(points).mean(dim=1))


class Decoder(nn.Module):
    """One block of causal attention, with tied input and output embeddings."""

    def __init__(self, tokens: int, width: int = 24) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, width)
        nn.init.normal_(self.embedding.weight, std=0.2)
        self.attention = nn.Linear(width, 3 * width)
        self.mixer = Gated(width)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.embedding(text)
        query, key, value = self.attention(hidden).chunk(3, dim=-1)
        hidden = hidden + functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return functional.linear(self.mixer(hidden), self.embedding.weight)


def pulse_net(*, norm: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv1d(1, 12, 7),
        nn.BatchNorm1d(12) if norm else nn.Identity(),
        nn.ReLU(),
        nn.Conv1d(12, 16, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveMaxPool1d(1),
        nn.Flatten(),
        nn.Linear(16, 5),
    )


class _ParallelBlock(nn.Module):
    """Attention and a SwiGLU side by side, behind one RMSNorm."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(_WIDTH)
        self.expand = nn.Linear(_WIDTH, 5 * _WIDTH, bias=False)
        self.project = nn.Linear(2 * _WIDTH, _WIDTH, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        *attended, gate, values = self.expand(self.norm(hidden)).chunk(5, dim=2)
        query, key, value = (part.unflatten(2, (4, -1)).transpose(1, 2) for part in attended)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        branches = [heads.transpose(1, 2).flatten(2), functional.silu(gate) * values]
        update: Tensor = self.project(torch.cat(branches, dim=2))
        return hidden + update


class ParallelDecoder(nn.Module):
    """A language model with parallel blocks, no biases, and a head tied to its embedding."""

    def __init__(self, symbols: int, length: int = 16) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(symbols, _WIDTH) / 6)
        self.places = nn.Parameter(torch.randn(length, _WIDTH) / 6)
        self.blocks = nn.Sequential(_ParallelBlock(), _ParallelBlock(), nn.RMSNorm(_WIDTH))

    def forward(self, text: Tensor) -> Tensor:
        hidden: Tensor = self.blocks(functional.embedding(text, self.tokens) + self.places)
        return hidden @ self.tokens.T


class PatchEncoder(nn.Module):
    """A vision transformer on nine overlapping patches of an 8 by 8 image, with mean pooling."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, _WIDTH, 4, stride=2)
        self.places = nn.Parameter(torch.randn(9, _WIDTH) / 50)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    _WIDTH, 2, 64, 0, "gelu", batch_first=True, norm_first=True
                )
                for _ in range(2)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, classes))

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.patches(images).flatten(2).transpose(1, 2) + self.places
        logits: Tensor = self.head(self.layers(hidden).mean(1))
        return logits
