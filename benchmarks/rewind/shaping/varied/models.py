"""Small networks of families that the shaping runs lack."""

from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards.tasks import perceptron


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
