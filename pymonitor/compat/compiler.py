"""What we know of the insides of torch's compiler, for the calls that `pymonitor run` replaces."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame as _eval_frame
from torch._compile import _disable_dynamo
from torch.jit._builtins import _get_builtin_table, _register_builtin

from pymonitor.torch_internals import INTERCEPTED, never_compiled


def intercepted(function: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `handler(function, ...)` instead. Under `torch.compile` the handler is not compiled,
    while `function` still is, since its compiled kernels round differently."""
    uncompiled, find_compiler = never_compiled(handler), _eval_frame.get_eval_frame_callback

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if compiler := find_compiler():
            return uncompiled(functools.partial(_compile, compiler, function), *args, **kwargs)
        return handler(function, *args, **kwargs)

    # `wraps` copies this from a compiled or disabled function. torch 2.10 follows it past `call`.
    vars(call).pop("_torchdynamo_orig_callable", None)
    replacement = _disable_dynamo(call, recursive=False)
    INTERCEPTED[replacement] = function
    return replacement


def keep_scriptable(replacement: Callable[..., Any], operator: str) -> None:
    """TorchScript knows some functions by their id, which a later function may get."""
    _register_builtin(replacement, operator)
    weakref.finalize(replacement, _get_builtin_table().pop, id(replacement), None).atexit = False


def compiled_like(given: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`given` is what the handler of `intercepted` got."""
    if isinstance(given, functools.partial) and given.func is _compile:
        return functools.partial(_compile, given.args[0], function)
    return function


def _compile(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    prior = _eval_frame.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        _eval_frame.set_eval_frame(prior)
