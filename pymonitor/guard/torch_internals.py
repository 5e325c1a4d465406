"""Every use of a private attribute of torch's optimizers, so that one test file can watch them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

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


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def has_patched_step(optimizer: Optimizer) -> bool:
    """Schedulers patch it too, but only to note the call."""
    step = vars(optimizer).get("step")
    return step is not None and not (
        getattr(step, "__globals__", None) is vars(lr_scheduler)
        and step.__wrapped__ is type(optimizer).step
    )


def has_fused_adagrad(device: torch.device) -> bool:
    key = device.type.upper()
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adagrad_", key)
