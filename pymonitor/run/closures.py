"""A step that is given a closure, which must run when, and as often as, it would have."""

from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch.optim import Optimizer

from pymonitor.guard.arguments import signature_of

_Function = Callable[..., Any]


class _Skipped(BaseException):
    """Leaves the optimizer's `step` from its closure, past any `except Exception` there."""


def find(
    step: _Function, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[_Function, Callable[[_Function], Any]] | None:
    """The closure, and the call of `step` with another function in its place."""
    if callable(closure := kwargs.get("closure")):
        return closure, lambda other: step(optimizer, *args, **{**kwargs, "closure": other})
    if args and callable(args[0]) and signature_of(type(optimizer).step).takes_closure_first:
        return args[0], lambda other: step(optimizer, other, *args[1:], **kwargs)
    return None


def step_after(
    closure: _Function,
    evaluate: _Function,
    call_with: Callable[[_Function], Any],
    step_with: Callable[[_Function], Any],
) -> Any:
    """For an optimizer that is known to run its closure before anything else."""
    with torch.enable_grad():
        unread = [result := evaluate()]
    returned = step_with(lambda: call_with(lambda: unread.pop() if unread else closure()))
    return result if unread and returned is None else returned


def step_around(
    closure: _Function,
    evaluate: _Function,
    call_with: Callable[[_Function], Any],
    judge: Callable[[], bool],
) -> Any:
    """Any other may do something first, so the step is judged when it asks for its closure.

    `judge` returns true if the step is to be skipped.
    """
    results: list[Any] = []

    def evaluate_and_judge(wrapped: _Function, _: object, args: Any, kwargs: Any) -> Any:
        if results:
            return wrapped(*args, **kwargs)
        results.append(evaluate(*args, **kwargs))
        if judge():
            raise _Skipped
        return results[0]

    try:
        return call_with(wrapt.FunctionWrapper(closure, evaluate_and_judge))
    except _Skipped:
        return results[0]
