"""Carries out a verdict that the host has read."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from pymonitor import _native, devices
from pymonitor.guard.fused import FusedStep
from pymonitor.tensors import are_on_host

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def enforce_on_host(
    optimizer: Optimizer,
    fused: FusedStep,
    params: Sequence[Tensor],
    views: _native.TensorList,
    factor: float,
) -> None:
    """Steps with the gradients multiplied by `factor`."""
    fused.hand_back()
    if factor != 1:
        if factor * _LARGEST_FLOAT32 > 1 and are_on_host(views) and fused.can_clip_on_cpu(views):
            fused.step(None, torch.tensor(1 / factor, dtype=torch.float32, device=devices.HOST))
            return
        _scale_gradients(params, views, factor)
    optimizer.step()


@torch.no_grad()
def _scale_gradients(params: Sequence[Tensor], views: _native.TensorList, factor: float) -> None:
    if not views.is_plain:
        for param in params:
            # An expanded gradient cannot be written in place.
            gradient = param.grad
            if gradient is not None and gradient.layout == torch.strided and 0 in gradient.stride():
                param.grad = gradient.clone()
    gradients = [gradient for param in params if (gradient := param.grad) is not None]
    if gradients:
        # A Python number would be wrapped in a new tensor for every gradient.
        scalar = torch.tensor(factor, dtype=torch.float64, device=devices.HOST)
        torch._foreach_mul_(gradients, scalar)
