"""What the core asks about the model itself. All of it waits for the device."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pymonitor.distributed.ranks import Ranks
from pymonitor.model import shards

# No sound update multiplies a tensor's largest weight by this much.
_WRECKING = 1e4
# Sound networks with ReLU keep more than this share of their first step's nonzero gradients.
_SURVIVING = 0.1
# Training takes far longer than from one snapshot to the next to do this to a largest weight.
_GROWING = 10
# A trained tensor keeps nearly all of itself from one snapshot to the next. Fresh values keep none.
_LEAST_KEPT = 0.1
# A tensor that has grown this much was overrun by updates, and not replaced.
_DROWNING = 2
# Fewer fresh values can resemble the old ones by chance.
_FEWEST_TO_COMPARE = 16
# The norm of a matrix's typical row is 0.58 after torch's default initialisation.
_LARGE_GAIN = 1.2
# One or two matrices can simply need to be large.
_FEWEST_MATRICES = 3


class Inspection(NamedTuple):
    """As in csrc/core/rewind_plan.h."""

    has_bad_weights: bool
    has_bad_snapshot: bool
    has_dead_units: bool
    was_edited: bool
    has_alternating_optimizer: bool
    has_grown_weights: bool
    has_doubled_matrices: bool
    has_wiped_layer: bool
    has_wiped_head: bool


def peaks_of(tensors: Iterable[Tensor]) -> list[float]:
    parts = (shards.local(tensor).detach() for tensor in tensors)
    return [float(torch.linalg.vector_norm(p, math.inf)) if p.numel() else 0.0 for p in parts]


def are_wrecked(peaks: Sequence[float], earlier: Sequence[float]) -> list[bool]:
    return [not now <= _WRECKING * max(1, old) for now, old in zip(peaks, earlier, strict=True)]


def wrecked_elements(tensor: Tensor, earlier_peak: float) -> Tensor:
    return ~(tensor.abs().float() <= _WRECKING * max(1, earlier_peak))


def has_any_grown(peaks: Sequence[float], earlier: Sequence[float]) -> bool:
    return any(now > _GROWING * max(1, old) for now, old in zip(peaks, earlier, strict=True))


@torch.no_grad()
def gains_of(weights: Iterable[Tensor]) -> list[float]:
    """For each matrix, by how much it multiplies the size of a random input."""
    parts = [shards.local(weight) for weight in weights if weight.dim() > 1]
    return [float(torch.linalg.vector_norm(part)) / max(len(part), 1) ** 0.5 for part in parts]


def have_doubled(gains: Sequence[float], at_first: Sequence[float]) -> bool:
    pairs = zip(gains, at_first, strict=True)
    doubled = sum(now > max(2 * first, _LARGE_GAIN) for now, first in pairs)
    return doubled >= max(len(gains) / 2, _FEWEST_MATRICES)


@torch.no_grad()
def is_wiped(weight: Tensor, saved: Tensor) -> bool:
    """Whether nothing is left of the saved values, though no vast update has drowned them."""
    now = shards.local(weight)
    if now.numel() < _FEWEST_TO_COMPARE or type(saved) is not Tensor or not now.is_floating_point():
        return False
    now, old = now.float().flatten(), saved.to(now.device).float().flatten()
    # A bias wanders around zero, where the gain of a normalisation layer does not.
    if weight.dim() < 2 and old.mean().abs() < old.std():
        return False
    size = old.dot(old)
    return bool(now.dot(old).abs() < _LEAST_KEPT * size and now.dot(now) < _DROWNING**2 * size)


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
