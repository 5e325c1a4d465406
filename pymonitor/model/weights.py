"""The trainable weights, in the same order in memory before and after an update."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pymonitor import _native
from pymonitor.model.parameters import Parameters
from pymonitor.torch_internals import local_tensors


class Weights:
    """This rank's share of each. One that is frozen or cannot be read, as if quantized, is `None`.

    Attributes:
        device: The one that they must be on, or `None` for any.
    """

    def __init__(self, parameters: Parameters, device: torch.device | None) -> None:
        self.device = device
        self._params = [p if _is_trained(p) else None for p in parameters.tensors]
        self._layouts: list[Any] = []

    def before_update(self) -> list[Tensor | None]:
        weights = self._readable()
        if not readable(weights).is_plain:
            weights = [
                w if w is None or readable([w]).is_plain else w.contiguous() for w in weights
            ]
        self._layouts = list(map(_layout_of, weights))
        return weights

    def after_update(self) -> list[Tensor | None]:
        """An optimizer that assigns to `data` may have changed a layout."""
        # An empty shard says nothing about the update.
        weights = [w if w is not None and w.numel() else None for w in self._readable()]
        pairs = zip(weights, self._layouts, strict=True)
        return [w if _layout_of(w) == old else _laid_out_as(old, w) for w, old in pairs]

    def matching(self, gradients: list[Tensor | None]) -> list[Tensor | None]:
        """The gradients whose elements lie where their weights' do."""
        pairs = zip(readable(gradients).tensors, self._layouts, strict=True)
        return [gradient if _layout_of(gradient) == layout else None for gradient, layout in pairs]

    def _readable(self) -> list[Tensor | None]:
        weights = readable(local_tensors(self._params)).tensors
        return [w if w is None or self.device in (None, w.device) else None for w in weights]


def readable(tensors: list[Tensor | None]) -> _native.TensorList:
    """Whatever native code cannot read in place counts as absent."""
    return _native.TensorList(tensors, lambda index, item: None)


def _is_trained(param: Tensor) -> bool:
    return not is_lazy(param) and (param.requires_grad or param.grad is not None)


def _layout_of(tensor: Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype)


def _laid_out_as(layout: Any, weight: Tensor | None) -> Tensor | None:
    if layout is None or weight is None or weight.shape != layout[0]:
        return None
    shape, strides, dtype = layout
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=weight.device)
    return copy.copy_(weight.detach())
