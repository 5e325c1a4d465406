"""Finds a copy of the weights, such as a moving average, that took in their broken values."""

import contextlib
import gc
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from pymonitor.model import shards
from pymonitor.rewind.inspection import wrecked_elements


@torch.no_grad()
def has_broken_copy(
    broken: Sequence[tuple[Tensor, float]], weights: Sequence[Tensor], known: Iterable[Tensor]
) -> bool:
    """`broken` has each broken weight with its earlier peak. `known` tensors are no copies."""
    if not broken:
        return False
    shapes = {part.shape for part in map(shards.local, weights) if part.numel()}
    taken = {None, *map(_memory_of, map(shards.local, known))}
    others = [t for t in _all_tensors() if t.shape in shapes and _memory_of(t) not in taken]
    # A stray tensor can have the shape of one weight, but only a copy has those of all.
    if {tensor.shape for tensor in others} != shapes:
        return False
    return any(
        _shares_fault(other, shards.local(w), peak) for w, peak in broken for other in others
    )


def _shares_fault(other: Tensor, weight: Tensor, peak: float) -> bool:
    """Another model that has died on its own is broken in other places too."""
    if other.shape != weight.shape:
        return False
    theirs = wrecked_elements(other, peak).to(weight.device)
    return bool(theirs.any() and wrecked_elements(weight, peak)[theirs].all())


def _all_tensors() -> list[Tensor]:
    """Only plain ones, since the compiler's fakes and nested tensors have no shape to compare."""
    tensors = (item for item in gc.get_objects() if issubclass(type(item), Tensor))
    parts = (shards.local(tensor) for tensor in tensors if tensor.grad_fn is None)
    plain = (part for part in parts if type(part) in (Tensor, Parameter) and not part.is_nested)
    return [part for part in plain if part.is_floating_point()]


def _memory_of(tensor: Tensor) -> int | None:
    with contextlib.suppress(RuntimeError, NotImplementedError):  # sparse ones have none
        return tensor.untyped_storage().data_ptr() or None
    return None
