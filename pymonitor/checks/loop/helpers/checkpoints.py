"""Watches a forward pass for layers in a reentrant checkpoint that backward() will never enter.

Such a checkpoint is an `autograd.Function`, which has a graph only if one of its inputs has. The
parameters that it uses do not count.
"""

import functools
import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from pymonitor.capture.hooks import Hooks, hookable_modules
from pymonitor.checks.loop.helpers.view import Loop


class CheckpointFinder:
    """Attributes:
    cut_off: The parameters of those layers, by id.
    """

    def __init__(self) -> None:
        self.cut_off: set[int] = set()
        self._wants_gradients = False  # at the latest layer outside a checkpoint

    def attach(self, loop: Loop, hooks: Hooks, untrained: Collection[int]) -> None:
        assert loop.module is not None
        for module in hookable_modules(loop.module):
            keys = [id(p) for p in module.parameters(recurse=False) if id(p) in untrained]
            hooks.around_forward(module, functools.partial(self._enter, keys))

    def _enter(self, keys: list[int], *arguments: object) -> None:
        """A part that the program itself runs under `no_grad()` is frozen on purpose."""
        if torch.is_grad_enabled() or (checkpoint := _running_checkpoint()) is None:
            self._wants_gradients = torch.is_grad_enabled()
        elif self._wants_gradients and not any(checkpoint.needs_input_grad):
            self.cut_off.update(keys)


def _running_checkpoint() -> Any:
    """The context of torch's, or of a library's like it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
            context = frame.f_locals.get("ctx")
            if isinstance(context, FunctionCtx) and "checkpoint" in type(context).__name__.lower():
                return context
    return None
