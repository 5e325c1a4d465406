"""torch's private tables of hooks, and how ours stay out of a program's copies and pickles."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pymonitor import torch_internals


def load_hooks_of(layer: nn.Module) -> dict[Any, Any]:
    """Scripted modules run these hooks, but refuse the public way of adding one."""
    return layer._load_state_dict_post_hooks


class UnlistedHook:
    """A module's hook that is left out of its copies, its pickles and its TorchScript."""


def unlist_hooks(module: nn.Module) -> None:
    """A call reads each table's `items`. All of those others go through these two methods."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        vars(table)["values"] = functools.partial(_listed_values, weakref.ref(table))
        _leave_out_of_copies(table)


def add_load_hook(module: nn.Module, key: str, hook: UnlistedHook) -> None:
    table = load_hooks_of(module)
    table[key] = hook
    _leave_out_of_copies(table)


def add_hook_before_loading(module: nn.Module, key: str, hook: UnlistedHook) -> None:
    table: Any = module._load_state_dict_pre_hooks
    table[key] = hook
    _leave_out_of_copies(table)


def remove_hook_before_loading(module: nn.Module, key: str, hook: UnlistedHook) -> None:
    table: Any = module._load_state_dict_pre_hooks
    if table.get(key) is hook:
        del table[key]


def keep_with(optimizer: Optimizer, item: object) -> None:
    """Makes the optimizer keep this alive, where no copy, pickle or `vars` of it shows that."""
    table, key = optimizer._optimizer_step_pre_hooks, id(optimizer)
    vars(table).setdefault("kept", {})[key] = item
    _leave_out_of_copies(table)
    # Another optimizer may have been given the same table.
    weakref.finalize(optimizer, _stop_keeping, weakref.ref(table), key).atexit = False


def _stop_keeping(reference: Callable[[], Any], key: int) -> None:
    if (table := reference()) is not None:
        table.kept.pop(key, None)


def _leave_out_of_copies(table: Any) -> None:
    vars(table)["__reduce_ex__"] = functools.partial(_reduce_to_listed, weakref.ref(table))


def _listed(table: Callable[[], Any]) -> list[tuple[Any, Any]]:
    return [(key, hook) for key, hook in table().items() if not isinstance(hook, UnlistedHook)]


def _listed_values(table: Callable[[], Any]) -> list[Any]:
    return [hook for _, hook in _listed(table)]


def _reduce_to_listed(table: Callable[[], Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_listed(table))


# The same in every layer, since compiled code checks the keys. torch's own are never negative.
_STANDING_KEY = -1


def add_standing_hook(layer: nn.Module, hook: UnlistedHook) -> bool:
    """The one forward pre-hook of ours that stays from step to step. True if it was added."""
    table: Any = layer._forward_pre_hooks
    if _STANDING_KEY in table or isinstance(layer, torch.jit.ScriptModule):
        return False
    unlist_hooks(layer)
    table[_STANDING_KEY] = hook
    return True


def remove_standing_hook(layer: nn.Module) -> None:
    if not are_hooks_fixed(layer):
        layer._forward_pre_hooks.pop(_STANDING_KEY, None)


def are_hooks_fixed(layer: nn.Module) -> bool:
    """Code that was compiled with a hook on a layer is compiled again when its hooks change."""
    return _STANDING_KEY in layer._forward_pre_hooks and torch_internals.has_compiled()


def count_hooks(params: Iterable[Any], modules: Iterable[nn.Module]) -> list[int]:
    return [
        *(len(p._backward_hooks or ()) + len(p._post_accumulate_grad_hooks or ()) for p in params),
        *(
            len(m._forward_hooks)
            + len(m._forward_pre_hooks)
            + len(m._backward_hooks)
            - (_STANDING_KEY in m._forward_pre_hooks)
            for m in modules
        ),
    ]
