"""Every use of a private attribute of torch's optimizers, so that one test file can watch them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch._compile import _disable_dynamo
from torch.optim import Optimizer

_Method = TypeVar("_Method", bound=Callable[..., Any])


def initialize_base(wrapper: Optimizer) -> None:
    """Sets up what `Optimizer.__init__` would, which itself would wipe the inner optimizer."""
    Optimizer.__setstate__(wrapper, {})


def delegates_hooks(step: _Method) -> _Method:
    """Marks a `step` that calls another, so that global step hooks fire once and not twice."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


def never_compiled(method: _Method) -> _Method:
    """Like `torch.compiler.disable`, without the seconds that importing the compiler takes."""
    return cast(_Method, _disable_dynamo(method))


def note_step_call(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning about call order when the first step is skipped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
