"""A fingerprint of the model's inputs on the first steps, for the ranks to compare.

Equal losses would not do: programs average their loss, and a contrastive one is shared.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pymonitor import torch_internals
from pymonitor.backends import devices
from pymonitor.backends.scalars import Scalar, widest_float
from pymonitor.compat import hook_tables
from pymonitor.model.naming import Model, find_ddp

_STEPS = 10
_TENSORS_A_STEP = 8
_ELEMENTS = 4096


class InputWatch(hook_tables.UnlistedHook):
    """A forward pre-hook that removes itself."""

    def __init__(self, model: Model | None) -> None:
        self._steps = 0
        self._parts: list[Tensor] = []
        module = _safe_to_hook(model)
        if module is not None:
            hook_tables.unlist_hooks(module)
        self._handle = (
            None if module is None else module.register_forward_pre_hook(self, with_kwargs=True)
        )

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # Validation often is the same on every rank.
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if not devices.is_any_capturing():
            found = islice(_tensors_in([args, kwargs], depth=4), _TENSORS_A_STEP - len(self._parts))
            self._parts += map(_fingerprint, found)

    def take(self, device: torch.device, is_captured: bool) -> Scalar:
        """Of the inputs since the last step, or NaN."""
        if self._handle is None:
            return math.nan
        parts, self._parts = self._parts, []
        self._steps += 1
        if self._steps > _STEPS or is_captured:
            self._handle.remove()
            self._handle = None
        if is_captured or not parts:
            return math.nan
        on_host = devices.is_host(device)
        return sum(float(part) if on_host or part.is_cpu else part.to(device) for part in parts)


def _safe_to_hook(model: Any) -> nn.Module | None:
    """A hook that comes and goes inside compiled code would have it compiled again."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        return None
    if torch_internals.compiled_original(model) is not model:
        return model
    ddp = find_ddp(model)
    module = model if ddp is None else ddp
    is_eager = isinstance(module, DistributedDataParallel) or not torch_internals.has_compiled()
    return module if is_eager else None


def _tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if torch_internals.is_ordinary_tensor(value) and value.numel():
            yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in islice(value.values() if isinstance(value, Mapping) else value, 64):
            yield from _tensors_in(item, depth - 1)


def _fingerprint(tensor: Tensor) -> Tensor:
    """A sum of evenly spaced elements, each times a factor of its own."""
    # Odd, or it would keep to a few columns, which might all be padding.
    spacing = tensor.numel() // _ELEMENTS | 1
    sample = tensor.detach().reshape(-1)[::spacing].to(widest_float(tensor.device))
    factors = torch.arange(len(sample), dtype=sample.dtype, device=sample.device).sin() + 2
    # The logarithm keeps a mask of -1e38 from drowning the rest.
    return (sample.nan_to_num().asinh().nan_to_num(0, 0, 0) * factors).sum()
