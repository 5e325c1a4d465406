"""Hooks that stay for a step or a few, change nothing, and never raise into the program."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from pymonitor import torch_internals
from pymonitor.backends import devices
from pymonitor.capture.loss_calls import Listener, Listening
from pymonitor.compat import hook_tables
from pymonitor.errors import raise_if_programs

# A program may stop stepping this optimizer and go on using the model.
_MAX_CALLS = 256


class Hooks:
    """A context that removes them all, and only then raises whatever one of them did."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle | Listening] = []
        self._error: Exception | None = None
        self.is_cut_short = False

    def __enter__(self) -> "Hooks":
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        self._remove_handles()
        if self._error and error_type is None:
            raise self._error

    def remove(self) -> None:
        self.is_cut_short = True
        self._remove_handles()

    def guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        """It leaves the hooks in place, since FSDP goes through them without a copy."""
        calls = 0

        def call(*args: Any) -> None:
            nonlocal calls
            calls += 1
            try:
                if calls > _MAX_CALLS or devices.is_any_capturing():
                    self.is_cut_short = True
                elif not self.is_cut_short:
                    function(*args)
            except Exception as error:
                raise_if_programs(error)
                self._error = error.with_traceback(None)  # its frames may hold a graph
                self.is_cut_short = True

        return call

    def before_accumulating(self, param: Tensor, function: Callable[[], None]) -> None:
        hook = functools.partial(_call_uncompiled, self.guarded(function))
        self._handles.append(param.register_hook(unserializable_hook(hook)))

    def after_accumulating(self, param: Tensor, function: Callable[[], None]) -> None:
        hook = functools.partial(_call_uncompiled, self.guarded(function))
        self._handles.append(param.register_post_accumulate_grad_hook(hook))

    def around_forward(
        self,
        module: nn.Module,
        before: Callable[[Any, Any], None],
        after: Callable[[Any], None] | None = None,
    ) -> None:
        """`before` gets the arguments and the keyword arguments, and `after` the output."""
        hook_tables.unlist_hooks(module)
        first = _ModuleHook(self.guarded(before))
        first.handles.append(module.register_forward_pre_hook(first, with_kwargs=True))
        if after:
            last = _ModuleHook(self.guarded(lambda _, output: after(output)))
            first.handles.append(module.register_forward_hook(last))
        self._handles += first.handles

    def on_loss_calls(self, function: Listener) -> None:
        self._handles.append(Listening(self.guarded(function)))

    def _remove_handles(self) -> None:
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()


class _ModuleHook(hook_tables.UnlistedHook):
    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self.handles: list[RemovableHandle] = []
        torch_internals.compile_only_inline(_ModuleHook.__call__)

    def __call__(self, module: nn.Module, *args: Any) -> None:
        if not torch.compiler.is_compiling():  # so that it leaves nothing in a compiled graph
            self._run(module, args)

    @torch_internals.never_compiled
    def _run(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if isinstance(module, nn.TransformerEncoderLayer) and not module.training:
            # Any hook would turn its fast path off, which rounds differently.
            for handle in self.handles:
                handle.remove()
        elif not torch_internals.is_in_backward():  # else a checkpoint is being recomputed
            self._function(*args)


@torch_internals.never_compiled
def _call_uncompiled(function: Callable[[], None], tensor: Tensor) -> None:
    function()


def can_hook(param: Tensor) -> bool:
    return param.requires_grad and param.is_leaf and not torch_internals.uses_compiled_autograd()


def hookable_modules(model: nn.Module) -> set[nn.Module]:
    """Leaves out those for which a hook could change the code that runs."""
    modules = set(model.modules())
    for module in list(modules):
        if torch_internals.is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
            modules.difference_update(module.modules())
        elif isinstance(module, nn.TransformerEncoderLayer):
            modules.difference_update(list(module.modules())[1:])
        elif hook_tables.are_hooks_fixed(module):
            modules.discard(module)
    return modules
