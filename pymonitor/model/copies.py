"""Copies of a module's buffers, which live on the module."""

import weakref
from typing import TypeVar

import torch
from torch import Tensor, nn

from pymonitor import torch_internals
from pymonitor.compat import hook_tables

_Kind = TypeVar("_Kind", bound="Copies")


class Copies(hook_tables.UnlistedHook):
    """It is a load hook, so that a load replaces the copies before the next batch can poison the
    buffers, and so that all the optimizers of a model share them."""

    def __init__(self) -> None:
        self.saved: dict[str, Tensor] = {}
        self._users: weakref.WeakSet[object] = weakref.WeakSet()

    @classmethod
    def of(cls: type[_Kind], module: nn.Module) -> _Kind | None:
        hook = hook_tables.load_hooks_of(module).get(cls.__name__)
        return hook if isinstance(hook, cls) else None

    @classmethod
    def attach(cls: type[_Kind], module: nn.Module, user: object) -> _Kind:
        copies = cls.of(module) or cls()
        copies._users.add(user)
        hook_tables.add_load_hook(module, cls.__name__, copies)
        copies(module)
        return copies

    def detach(self, module: nn.Module, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            hook_tables.load_hooks_of(module).pop(type(self).__name__, None)

    def __call__(self, module: nn.Module, incompatible_keys: object = None) -> None:
        buffers = torch_internals.buffers_of(module)
        for name in list(self.saved):
            if torch_internals.is_plain(live := torch_internals.buffer_in(buffers, name)):
                copy_into(self.saved, name, live)


def copy_into(copies: dict[str, Tensor], name: str, values: Tensor) -> None:
    """In place where it can be, since a captured graph may hold the copy's address."""
    if name in copies and are_alike(copies[name], values):
        copies[name].copy_(values.detach())
    else:
        with torch.inference_mode(False):
            copies[name] = values.detach().clone()


def are_alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
