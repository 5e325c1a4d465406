"""DTensors, as the plain tensors that this rank holds."""

import math
import sys
from typing import Any

import torch
from torch import Tensor


def is_dtensor(tensor: object) -> bool:
    # Importing it takes a second, and a program that has not has no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    if is_dtensor(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    return tensor  # type: ignore[no-any-return]


@torch.no_grad()
def local_gradient(param: Any) -> Tensor | None:
    gradient = param.grad
    if not is_dtensor(gradient):
        return gradient  # type: ignore[no-any-return]
    if gradient.placements != param.placements:
        # The squares of partial sums do not add up to the square of their sum. The optimizer
        # would have to reduce them anyway.
        gradient = param.grad = gradient.redistribute(placements=param.placements)
    return gradient.to_local()  # type: ignore[no-any-return]


def count_shards(param: Any) -> int:
    if not is_dtensor(param):
        return 1
    # Not `is_shard`, which is false for the strided shards of FSDP over tensor parallelism.
    placed = zip(param.placements, param.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in placed if not placement.is_replicate())


def meshes_of(params: list[Any]) -> set[Any]:
    return {param.device_mesh for param in params if is_dtensor(param)}
