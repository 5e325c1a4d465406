"""Declares the torch operators.

This runs as soon as torch has been imported, perhaps by a module of pymonitor that is itself only
half imported. So the operators find their code when they are called.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

_SCHEMAS = {
    "grad_stats": "(Tensor[] tensors) -> (Tensor, Tensor)",
    "update_loss_stats": "(Tensor(a!) state, Tensor loss) -> ()",
}


def _in_ops(name: str) -> Callable[..., Any]:
    find = functools.cache(lambda: getattr(importlib.import_module("pymonitor.ops"), name))
    return lambda *args: find()(*args)


# torch.library.custom_op would be shorter, but costs several times more a call.
_library = torch.library.Library("pymonitor", "DEF")
for _name, _schema in _SCHEMAS.items():
    _library.define(_name + _schema)
    _library.impl(_name, _in_ops(f"_{_name}"), "CompositeExplicitAutograd")
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"pymonitor::{_name}", _in_ops(f"_fake_{_name}"), lib=_library)
