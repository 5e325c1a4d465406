"""Transformers that are not plain stacks of torch's causal layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_WIDTH = 32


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
