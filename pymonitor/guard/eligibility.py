"""Which optimizers can be guarded at all."""

import inspect
import warnings

import torch
from torch import nn
from torch.optim import Optimizer

from pymonitor.guard.delegate import DelegatingOptimizer

# Each divides by the root of a squared gradient plus an epsilon, and both underflow in float16.
_DIVIDING_OPTIMIZERS = (
    *(torch.optim.Adam, torch.optim.AdamW, torch.optim.Adamax, torch.optim.NAdam),
    *(torch.optim.RAdam, torch.optim.RMSprop, torch.optim.Adagrad),
)
# The usual interfaces of sharpness-aware minimisation.
_TWO_PASSES = (
    ("first_step", "second_step"),
    ("ascent_step", "descent_step"),
    ("perturb_weights", "unperturb"),
)


def check_wrappable(optimizer: object, model: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer instance, not {_describe(optimizer)}"
        )
    if isinstance(optimizer, DelegatingOptimizer):
        raise TypeError("this optimizer is already monitored: wrap it once")
    if not (model is None or isinstance(model, nn.Module)):
        raise TypeError(f"model must be a torch.nn.Module or None, not {_describe(model)}")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if isinstance(optimizer, torch.optim.LBFGS) or (closure and closure.default is closure.empty):
        raise TypeError(
            f"{type(optimizer).__name__} cannot be guarded: it evaluates its closure many times "
            "in one step while it moves the parameters, so there is no one gradient to judge "
            "before they change"
        )
    if passes := next((p for p in _TWO_PASSES if all(hasattr(optimizer, n) for n in p)), None):
        raise TypeError(two_pass_refusal(optimizer, f"in {' and '.join(passes)}"))
    if isinstance(optimizer, _DIVIDING_OPTIMIZERS) and any(
        param.dtype == torch.float16
        for group in optimizer.param_groups
        for param in group["params"]
    ):
        warnings.warn(
            f"{type(optimizer).__name__} on float16 parameters can make NaN weights from finite "
            "gradients, which no guard can see coming. Keep the parameters in float32 under "
            "autocast, or use bfloat16.",
            RuntimeWarning,
            stacklevel=3,
        )


def two_pass_refusal(optimizer: Optimizer, where: str) -> str:
    return (
        f"{type(optimizer).__name__} cannot be guarded: it takes two gradients for one update "
        f"({where}), and moves the parameters in between. Wrap the optimizer inside it instead, as "
        "in sam.base_optimizer = MonitoredOptimizer(sam.base_optimizer, model)"
    )


def _describe(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
