"""Turns what users hand over into what native code can read, or says why it cannot."""

import numbers
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pymonitor import _native, devices, shards

_MEASURABLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
)

# A number, or a private copy of one on an accelerator, where reading it would be a wait.
Scalar = float | Tensor


def view_all(
    tensors: Sequence[Tensor | None], describe: Callable[[int], str]
) -> _native.TensorList:
    """`None` stands for an absent gradient. `describe(index)` names a tensor in errors."""
    return _native.TensorList(tensors, lambda index, item: _stand_in(item, describe(index)))


def are_on_host(views: _native.TensorList) -> bool:
    return not views.is_mixed and (views.first is None or devices.is_host(views.first.device))


def _stand_in(item: object, what: str) -> Tensor:
    if not isinstance(item, Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(item).__name__}")
    if item.dtype not in _MEASURABLE:
        raise TypeError(
            f"{what} has dtype {item.dtype}; only float16, bfloat16, float32, float64 and "
            "complex tensors can be measured"
        )
    if item.is_meta:
        raise ValueError(f"{what} is on the meta device, so it has no values to measure")
    if item.is_sparse:
        # Repeated indices add up before they are squared.
        return item.detach().coalesce().values()
    if item.is_mkldnn:
        return item.detach().to_dense()
    if item.layout != torch.strided or item.is_nested:
        return item.detach().values()
    raise ValueError(
        f"{what} has no memory to read: its storage was freed, or it is a tensor subclass that "
        f"wraps other tensors (its type is {type(item).__name__})"
    )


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
    if devices.is_host(value.device):
        return float(value.item())
    if value.is_meta:
        raise ValueError(f"{what} is on the meta device, so it has no value")
    return value.detach().reshape(()).to(widest_float(value.device), copy=True)


def capture_loss(loss: object) -> Scalar:
    if isinstance(loss, Tensor) and not loss.is_floating_point():
        raise TypeError(f"the loss must be a floating-point tensor, but has dtype {loss.dtype}")
    return capture_scalar(loss, "the loss")


def is_loss(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, float)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32
