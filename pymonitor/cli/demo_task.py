"""The demo's model and data: a character-level transformer on Python's own documentation."""

import math
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 48
_BATCH_SIZE = 24
_WIDTH = 64
_VOCABULARY = 128


@dataclass(frozen=True)
class TokenBatch:
    text: Tensor
    weights: Tensor  # of each character's loss, as data pipelines use for masking and sampling


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(_VOCABULARY, _WIDTH)
        self.position = nn.Parameter(torch.randn(CONTEXT, _WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _WIDTH, 4, 2 * _WIDTH, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, _VOCABULARY)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.embed(text) + self.position
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits: Tensor = self.head(self.norm(hidden))
        return logits


def loss_on(model: Transformer, batch: TokenBatch) -> Tensor:
    device = model.position.device
    text, weights = (part.to(device, non_blocking=True) for part in (batch.text, batch.weights))
    losses = functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:], reduction="none")
    return (losses * weights).sum() / weights.count_nonzero()


def load(steps: int) -> tuple[list[TokenBatch], TokenBatch, dict[int, str]]:
    """Training batches, held-out text, and the faults that were injected, by step."""
    words = " ".join(topics[name] for name in sorted(topics)).split()
    text = torch.tensor(list(" ".join(words).encode("ascii", errors="replace")))
    generator = torch.Generator().manual_seed(0)
    rows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=generator)]
    held_out, training = rows[:256], rows[256:]
    batches = [
        _clean(training[picks])
        for picks in torch.randint(len(training), (steps, _BATCH_SIZE), generator=generator)
    ]

    huge, nan, masked = (round(steps * share) for share in (0.25, 0.62, 0.83))
    batches[huge].weights[0] = 1e6
    batches[nan].weights[0, 0] = math.nan
    batches[masked].weights.zero_()
    faults = {
        huge: "one sample's weight is a million",
        nan: "one character's weight is NaN",
        masked: "every character is masked, so the loss is 0/0",
    }
    return batches, _clean(held_out), faults


def flip_bit(model: Transformer) -> None:
    """The exponent's top bit, as faulty memory might. It makes a weight of 0.1 into 3e37."""
    model.head.weight.data.view(torch.int32)[ord("e"), 0] ^= 1 << 30


def _clean(text: Tensor) -> TokenBatch:
    return TokenBatch(text, torch.ones(len(text), CONTEXT))
