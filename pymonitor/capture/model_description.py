"""What a comparison must know of a run's parameters, settings and arithmetic."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pymonitor import torch_internals
from pymonitor.backends import devices
from pymonitor.model import shards
from pymonitor.model.optimizer_list import members_of
from pymonitor.model.parameters import Parameters

# The rate is in each step's own line.
_NOT_SETTINGS = ("params", "param_names", "lr")
_NUMBERS = (bool, int, float, type(None))
_NOT_PLAIN = object()
_MAX_ITEMS = 8  # of a setting such as betas. A longer list is state
# Back from the loss. Under autocast, the last layer's product is among the first few.
_NODES_SEARCHED = 500
_16_BIT = (torch.bfloat16, torch.float16)


def describe_model(optimizer: Optimizer, parameters: Parameters, ranks: int) -> dict[str, Any]:
    groups = parameters.group_numbers()
    return {
        "optimizer": " and ".join(each.__class__.__name__ for each in members_of(optimizer)),
        "ranks": ranks,
        "parameters": [
            [
                name,
                [] if is_lazy(p) else list(p.shape),
                _name_of(p.dtype),
                groups[p],
                parameters.partition or _layout_of(p),
            ]
            for name, p in zip(parameters.names, parameters.tensors, strict=True)
        ],
    }


def read_settings(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """For each name, its value in each group, or in all of them. Text may be the user's own."""
    found: dict[str, list[Any]] = {}
    for number, group in enumerate(groups):
        for name, value in group.items():
            if name not in _NOT_SETTINGS and (plain := _plain(value)) is not _NOT_PLAIN:
                found.setdefault(str(name), [None] * len(groups))[number] = plain
    return {
        name: each[:1] if each.count(each[0]) == len(each) else each for name, each in found.items()
    }


def precision_of(loss: Tensor, parameters: Parameters) -> str | None:
    """The coarsest arithmetic on the way to the loss, or `None` if a compiler hides it."""
    seen, waiting, is_hidden = set[Any](), deque[Any]([loss.grad_fn]), False
    while waiting and len(seen) < _NODES_SEARCHED:
        if (node := waiting.popleft()) is None or node in seen:
            continue
        seen.add(node)
        if narrow := [each for each in torch_internals.dtypes_of_results(node) if each in _16_BIT]:
            return _name_of(narrow[0])
        is_hidden |= "CompiledFunction" in node.name()
        waiting += (earlier for earlier, _ in node.next_functions)
    if is_hidden:
        return None
    return "tf32" if _may_use_tf32(parameters) else "float32"


def _plain(value: object) -> Any:
    if isinstance(value, np.number | np.bool_):  # as a schedule that NumPy computed has
        value = value.item()
    if isinstance(value, tuple | list) and len(value) <= _MAX_ITEMS:
        items = list(map(_plain, value))
        return _NOT_PLAIN if _NOT_PLAIN in items else items
    return value if type(value) in _NUMBERS else _NOT_PLAIN


def _may_use_tf32(parameters: Parameters) -> bool:
    if not devices.is_cuda(parameters.device):
        return False
    backends: Any = torch.backends
    has_convolutions = any(not is_lazy(p) and p.ndim > 2 for p in parameters.tensors)
    kinds = [backends.cuda.matmul, backends.cudnn.conv if has_convolutions else None]
    if any("weight_hh" in name for name in parameters.names):
        kinds.append(backends.cudnn.rnn)
    return any(kind is not None and kind.fp32_precision == "tf32" for kind in kinds)


def _layout_of(param: Tensor) -> str:
    """Signed sums can be compared only between tensors for which this is the same."""
    if is_lazy(param):
        return "lazy"
    if (pieces := shards.count_shards(param)) > 1:
        return f"shards {pieces} {list(shards.local(param).shape)}"
    gradient = param.grad
    if param.layout != torch.strided or (gradient is not None and gradient.layout != torch.strided):
        return "sparse"
    local = shards.local(param)
    return "" if local.is_contiguous() else f"strides {list(local.stride())}"


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
