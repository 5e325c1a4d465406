"""A model's names without the parts that wrappers add, so that logs do not depend on them."""

from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from pymonitor import torch_internals

_WRAPPER_PARTS = ("_orig_mod", "_checkpoint_wrapped_module")


class Model(Protocol):
    def named_parameters(self) -> Iterable[tuple[str, Tensor]]: ...
    def named_modules(self) -> Iterable[tuple[str, nn.Module]]: ...


# It gives `None` if there is no model, or if the program has let go of it.
ModelReference = Callable[[], Model | None]


def unwrapped(model: Model) -> Model:
    inner = torch_internals.compiled_original(model)
    return inner.module if isinstance(inner, DataParallel | DistributedDataParallel) else model


def find_ddp(model: Model | None) -> DistributedDataParallel | None:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((m for m in modules if isinstance(m, DistributedDataParallel)), None)


def clean_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def named_modules(model: Model | None) -> list[tuple[str, nn.Module]]:
    named = () if model is None else unwrapped(model).named_modules()
    return [(clean_name(name), module) for name, module in named]
