"""The gradient's product with the way from a snapshot to the present weights.

csrc/core/gradient_check.h says what is made of it.
"""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from pymonitor.backends.measurement import StepInputs
from pymonitor.backends.scalars import read_scalars
from pymonitor.distributed.ranks import Ranks
from pymonitor.model import shards


class Slope:
    """While it lives, each backward pass is measured, before the program can clip its gradients."""

    def __init__(self, weights: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
        self._pairs = list(zip(weights, saved, strict=True))
        self._products: dict[Tensor, Tensor] = {}
        hooks = [
            weight.register_post_accumulate_grad_hook(functools.partial(_note, self._products, old))
            for weight, old in self._pairs
            if weight.requires_grad
        ]
        weakref.finalize(self, _remove, hooks)

    def take(self, inputs: StepInputs, ranks: Ranks) -> float:
        """Of the coming step, over all ranks. It waits for the device."""
        if inputs.was_unscaled:
            self._products.clear()
        for weight, old in self._pairs:
            if weight not in self._products:
                _note(self._products, old, weight)
        scale, *products = read_scalars([inputs.grad_scale, *self._products.values()])
        counts = map(shards.count_shards, self._products)
        own = sum(product * count for product, count in zip(products, counts, strict=True))
        self._products.clear()
        return ranks.mean_of(own / scale if scale else 0.0)


@torch.no_grad()
def _note(products: dict[Tensor, Tensor], saved: Tensor, weight: Tensor) -> None:
    if weight.grad is None:
        return
    now, gradient = shards.local(weight), shards.local(weight.grad)
    if now.shape == gradient.shape == saved.shape:
        wide = torch.promote_types(now.dtype, torch.float32)
        way = now.to(wide) - saved.to(now.device, non_blocking=True)
        products[weight] = torch.real((gradient * way.conj()).sum())


def _remove(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
