"""Turns tensors into memory that native code can read, or says why it cannot."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pymonitor import _native

MEASURABLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
)


def view_all(
    tensors: Sequence[Tensor | None], describe: Callable[[int], str]
) -> _native.TensorList:
    """`None` stands for an absent gradient. `describe(index)` names a tensor in errors."""
    return _native.TensorList(tensors, lambda index, item: _stand_in(item, describe(index)))


def _stand_in(item: object, what: str) -> Tensor:
    if not isinstance(item, Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(item).__name__}")
    if item.dtype not in MEASURABLE:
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
