"""DTensors, as the plain tensors that this rank holds."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pymonitor import torch_internals


def is_dtensor(tensor: object) -> bool:
    # Importing it takes a second, and a program that has not has no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    return torch_internals.local_tensors([tensor])[0]  # type: ignore[no-any-return]


def joiner_for(tensor: Any) -> Callable[[Tensor], Tensor]:
    """Makes a tensor like this one from a local part, without keeping this one alive."""
    if not is_dtensor(tensor):
        return lambda part: part
    layout = {"placements": tensor.placements, "shape": tensor.shape, "stride": tensor.stride()}
    return functools.partial(type(tensor).from_local, device_mesh=tensor.device_mesh, **layout)


def local_gradients(params: list[Any]) -> list[Tensor | None]:
    gradients = torch_internals.gradients_of_subclasses(params)
    for index in torch_internals.find_other_layouts(gradients, params):
        param, gradient = params[index], gradients[index]
        if gradient.placements != param.placements:
            # The squares of partial sums do not add up to the square of their sum. The optimizer
            # would have to reduce them anyway.
            with torch.no_grad():
                gradients[index] = param.grad = gradient.redistribute(placements=param.placements)
    return torch_internals.local_tensors(gradients)


def count_shards(param: Any) -> int:
    if not is_dtensor(param):
        return 1
    # Not `is_shard`, which is false for the strided shards of FSDP over tensor parallelism.
    placed = zip(param.placements, param.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in placed if not placement.is_replicate())
