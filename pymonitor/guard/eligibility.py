"""Which optimizers can be guarded at all."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pymonitor.compat import deepspeed
from pymonitor.distributed.collectives import is_horovod
from pymonitor.guard.delegate import DelegatingOptimizer
from pymonitor.model.naming import Model
from pymonitor.model.optimizer_list import OptimizerList
from pymonitor.model.parameters import Parameters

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


def as_one_optimizer(given: Any) -> Optimizer:
    if not isinstance(given, list | tuple):
        return given  # type: ignore[no-any-return]
    return given[0] if len(given) == 1 else OptimizerList(given)


def check_wrappable(given: object, model: object) -> None:
    """`given` is an optimizer, or a list or tuple of them."""
    if not (model is None or isinstance(model, nn.Module)):
        raise TypeError(f"model must be a torch.nn.Module or None, not {_describe(model)}")
    members: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if any(map(deepspeed.owns, (*members, model))):
        raise NotImplementedError(deepspeed.REFUSAL)
    if not members:
        raise ValueError("optimizer is an empty list: give at least one")
    for member in members:
        _check_optimizer(member)
    if len(members) > 1 and any(map(is_horovod, members)):
        raise TypeError("each of Horovod's optimizers needs a wrapper of its own")
    check_disjoint(members, model)


def check_disjoint(members: Sequence[Optimizer], model: Model | None) -> None:
    holders: dict[torch.Tensor, int] = {}
    for index, member in enumerate(members if len(members) > 1 else ()):
        for param in (param for group in member.param_groups for param in group["params"]):
            if (first := holders.setdefault(param, index)) != index:
                name = Parameters(member, lambda: model).name_of[param]
                raise ValueError(
                    f"the parameter {name} is in two of the optimizers, number {first} "
                    f"({type(members[first]).__name__}) and number {index} "
                    f"({type(member).__name__}), so each step would update it twice. Give every "
                    "parameter to one of them, and check for tied weights"
                )


def _check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer instance, not {_describe(optimizer)}"
        )
    if isinstance(optimizer, DelegatingOptimizer):
        raise TypeError("this optimizer is already monitored: wrap it once")
    name = optimizer.__class__.__name__
    closure = inspect.signature(optimizer.__class__.step).parameters.get("closure")
    if isinstance(optimizer, torch.optim.LBFGS) or (closure and closure.default is closure.empty):
        raise TypeError(
            f"{name} cannot be guarded: it evaluates its closure many times "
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
            f"{name} on float16 parameters can make NaN weights from finite "
            "gradients, which no guard can see coming. Keep the parameters in float32 under "
            "autocast, or use bfloat16.",
            RuntimeWarning,
            stacklevel=4,
        )


def two_pass_refusal(optimizer: Optimizer, where: str) -> str:
    return (
        f"{optimizer.__class__.__name__} cannot be guarded: it takes two gradients for one update "
        f"({where}), and moves the parameters in between. Wrap the optimizer inside it instead, as "
        "in sam.base_optimizer = MonitoredOptimizer(sam.base_optimizer, model)"
    )


def _describe(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
