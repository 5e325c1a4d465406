"""The private attributes of torch that only the checks of the loop use."""

from typing import Any

import torch
from torch import nn


def shape_of_result(node: Any, place: int) -> tuple[int, ...]:
    """Of the forward operation. A nested tensor has none."""
    metadata = node._input_metadata[place]
    return (-1,) if metadata.is_nested_tensor else tuple(metadata.shape)


def reduced_dimensions(node: Any) -> tuple[int, ...]:
    return tuple(getattr(node, "_saved_dim", None) or (0,))


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Without coalescing a sparse tensor, which would wait for its device."""
    if tensor.layout == torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def list_parameters(model: nn.Module | None) -> list[torch.Tensor]:
    """Several times as fast as `parameters()`, which builds every name. Tied ones may repeat."""
    params: list[Any] = []
    waiting, seen = [model], set()
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            params += module._parameters.values()
            if children := module._modules:
                waiting += list(children.values())[::-1]
    return [param for param in params if param is not None]


def parameters_by_id(model: nn.Module | None) -> dict[int, torch.Tensor]:
    return {id(param): param for param in list_parameters(model)}
