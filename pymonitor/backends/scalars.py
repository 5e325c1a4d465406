"""Losses, rates and metrics, taken as they are now without waiting for a device."""

import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from pymonitor.model import shards

# A number, or a private copy of one on an accelerator, where reading it would be a wait.
Scalar = float | Tensor


def capture_scalar(value: object, what: str) -> Scalar:
    """The value as it is now, without its graph and without waiting for a device."""
    if not isinstance(value, Tensor):
        if isinstance(value, numbers.Real):
            return float(value)
        raise TypeError(f"{what} must be a real number or a tensor, not {type(value).__name__}")
    if value.numel() != 1:
        raise ValueError(
            f"{what} must be a single number, but has shape {tuple(value.shape)}: "
            "reduce it with mean() or sum()"
        )
    if type(value) is not Tensor and shards.is_dtensor(value):
        if shards.count_shards(value) > 1:
            raise ValueError(
                f"{what} is a DTensor of which this rank holds only a part: pass its "
                "full_tensor(), on every rank"
            )
        value = shards.local(value)
    if value.is_complex():
        raise TypeError(f"{what} must be real, but has dtype {value.dtype}")
    if value.is_cpu:
        return float(value.item())
    if value.is_meta:
        raise ValueError(f"{what} is on the meta device, so it has no value")
    return value.detach().reshape(()).to(widest_float(value.device), copy=True)


def capture_loss(loss: object) -> Scalar:
    if isinstance(loss, Tensor) and not loss.is_floating_point():
        raise TypeError(f"the loss must be a floating-point tensor, but has dtype {loss.dtype}")
    return capture_scalar(loss, "the loss")


def read_scalars(scalars: Sequence[Scalar]) -> list[float]:
    """Brings 0-dim tensors to the host, in one read a device."""
    values = [math.nan if isinstance(scalar, Tensor) else scalar for scalar in scalars]
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index, scalar in enumerate(scalars):
        if isinstance(scalar, Tensor):
            by_device[scalar.device][index] = scalar
    for group in by_device.values():
        # Stacking mixed dtypes would take a copy for each tensor.
        by_dtype: dict[torch.dtype, list[int]] = defaultdict(list)
        for index, scalar in group.items():
            by_dtype[scalar.dtype].append(index)
        stacks = [torch.stack([group[index] for index in part]) for part in by_dtype.values()]
        order = itertools.chain.from_iterable(by_dtype.values())
        for index, value in zip(order, torch.cat(stacks).tolist(), strict=True):
            values[index] = value
    return values


def is_loss(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, float)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32
