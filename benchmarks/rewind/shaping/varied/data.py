"""Synthetic tasks. Each is the same under every seed, and has noise that no model can fit."""

import math

import torch
from torch import Tensor

from benchmarks.guards import tasks
from benchmarks.guards.tasks import Rows

USERS, ITEMS = 120, 80
TOKENS = 24
_ROWS, _HELD_OUT = 12_000, 1500


def _generator(variant: int) -> torch.Generator:
    return torch.Generator().manual_seed(1000 + variant)


def _split(inputs: Tensor, targets: Tensor) -> tuple[Rows, Rows]:
    return tasks.split(Rows.clean(inputs, targets), _HELD_OUT)


def plant(variant: int = 0) -> tuple[Rows, Rows]:
    """Four outputs are a smooth function of twelve sensors. Each variant has its own function."""
    random = _generator(variant)
    sensors = torch.randn(_ROWS, 12, generator=random)
    hidden = (sensors @ torch.randn(12, 10, generator=random) / 2.5).tanh()
    outputs = hidden @ torch.randn(10, 4, generator=random) / 2
    return _split(sensors, outputs + 0.2 * torch.randn(_ROWS, 4, generator=random))


def clusters(variant: int = 0) -> tuple[Rows, Rows]:
    """Each of eight classes is five overlapping clusters in 16 dimensions."""
    random = _generator(variant)
    centres = torch.randn(40, 16, generator=random)
    picks = torch.randint(40, (_ROWS,), generator=random)
    return _split(centres[picks] + 0.9 * torch.randn(_ROWS, 16, generator=random), picks % 8)


def waves(slowest: float = 0.2, fastest: float = 0.9) -> tuple[Rows, Rows]:
    """The task is to forecast four samples of a noisy sine from the 24 before them."""
    random = _generator(0)
    speed, phase, size = torch.rand(3, _ROWS, 1, generator=random)
    angles = (slowest + (fastest - slowest) * speed) * torch.arange(28) + math.tau * phase
    samples = (0.5 + size) * angles.sin() + 0.15 * torch.randn(_ROWS, 28, generator=random)
    return _split(samples[:, :24], samples[:, 24:])


def ratings() -> tuple[Rows, Rows]:
    """A row is a user and an item, and the table of ratings has rank four."""
    random = _generator(0)
    table = torch.randn(USERS, 4, generator=random) @ torch.randn(4, ITEMS, generator=random) / 2
    table += 0.3 * torch.randn(USERS, ITEMS, generator=random)
    pairs = torch.cartesian_prod(torch.arange(USERS), USERS + torch.arange(ITEMS))
    return _split(pairs, table.view(-1, 1))


def terrain() -> tuple[Rows, Rows]:
    """The task is to give the height of a hilly surface at a point of the plane."""
    random = _generator(0)
    points = 2 * torch.rand(_ROWS, 2, generator=random) - 1
    hills = points @ (3 * torch.randn(2, 8, generator=random)) + torch.arange(8)
    heights = hills.sin().sum(dim=1, keepdim=True) / 2
    return _split(points, heights + 0.15 * torch.randn(_ROWS, 1, generator=random))


def sentences(variant: int = 0) -> tuple[Rows, Rows]:
    """Tokens from a Markov chain. Each variant is a language with its own TOKENS tokens."""
    random = _generator(variant)
    successors = (4 * torch.randn(TOKENS, TOKENS, generator=random)).softmax(dim=1)
    tokens = [torch.randint(TOKENS, (_ROWS // 2,), generator=random)]
    for _ in range(12):
        tokens.append(successors[tokens[-1]].multinomial(1, generator=random).squeeze(1))
    text = torch.stack(tokens, dim=1) + variant * TOKENS
    return _split(text[:, :-1], text[:, 1:])


def point_clouds() -> tuple[Rows, Rows]:
    """The task is to give the spread along each axis of a set of ten points."""
    random = _generator(0)
    spreads = 0.2 + 2 * torch.rand(_ROWS, 1, 3, generator=random)
    points = spreads * torch.randn(_ROWS, 10, 3, generator=random)
    return _split(points, points.std(dim=1) + 0.1 * torch.randn(_ROWS, 3, generator=random))


def joined(*parts: Rows) -> Rows:
    inputs = torch.cat([rows.inputs for rows in parts])
    return Rows.clean(inputs, torch.cat([rows.targets for rows in parts]))
