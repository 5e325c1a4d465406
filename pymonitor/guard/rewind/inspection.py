"""What the core asks about the model itself. All of it waits for the device."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pymonitor.distributed.ranks import Ranks
from pymonitor.model import shards

# No sound update multiplies a tensor's largest weight by this much.
_WRECKING = 1e4
# Sound networks with ReLU keep more than this share of their first step's nonzero gradients.
_SURVIVING = 0.1


def peaks_of(tensors: Iterable[Tensor]) -> list[float]:
    parts = (shards.local(tensor).detach() for tensor in tensors)
    return [float(torch.linalg.vector_norm(p, math.inf)) if p.numel() else 0.0 for p in parts]


def are_wrecked(peaks: Sequence[float], earlier: Sequence[float]) -> list[bool]:
    return [not now <= _WRECKING * max(1, old) for now, old in zip(peaks, earlier, strict=True)]


def are_replaced(peaks: Sequence[float], earlier: Sequence[float]) -> bool:
    """Weights that were swapped out and back, as for an evaluation, differ by rounding at most."""
    pairs = [pair for pair in zip(peaks, earlier, strict=True) if any(pair)]  # shards can be empty
    return sum(not math.isclose(now, old, rel_tol=1e-6) for now, old in pairs) > len(pairs) / 2


def count_nonzero_gradients(weights: Sequence[Tensor]) -> list[int | None]:
    gradients = (None if w.grad is None else shards.local(w.grad) for w in weights)
    return [
        int(grad.count_nonzero()) if grad is not None and grad.layout == torch.strided else None
        for grad in gradients
    ]


def has_dead_units(weights: Sequence[Tensor], at_first: Sequence[int | None], ranks: Ranks) -> bool:
    """A batch with no gradient at all, as with a sparse reward, says nothing."""
    pairs = list(zip(count_nonzero_gradients(weights), at_first, strict=True))
    are_known = [now is not None and bool(first) for now, first in pairs]
    are_alive = [bool(now and first and now >= _SURVIVING * first) for now, first in pairs]
    flags = ranks.on_any_rank(are_known + are_alive)
    known, alive = sum(flags[: len(pairs)]), sum(flags[len(pairs) :])
    return 0 < alive <= known / 2
