"""Carries out a verdict that the host has read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pymonitor import _native


@torch.no_grad()
def scale_gradients(params: Sequence[Tensor], views: _native.TensorList, factor: float) -> None:
    if views.has_repeats:
        for param in params:
            # An expanded gradient cannot be written in place.
            if param.grad is not None and not param.grad.is_sparse and 0 in param.grad.stride():
                param.grad = param.grad.clone()
    gradients = [gradient for param in params if (gradient := param.grad) is not None]
    if gradients:
        # A Python number would be wrapped in a new tensor for every gradient.
        torch._foreach_mul_(gradients, torch.tensor(factor, dtype=torch.float64, device="cpu"))
