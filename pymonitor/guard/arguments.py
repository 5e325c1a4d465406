"""What the wrapped optimizer's own `step` is given."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.optim import Optimizer

from pymonitor import torch_internals
from pymonitor.guard.eligibility import two_pass_refusal
from pymonitor.model.optimizer_list import OptimizerList, members_of
from pymonitor.updaters.inner import NO_ARGUMENTS, Arguments


class Evaluated(NamedTuple):
    """The user's closure, which has already run."""

    result: Any


class _Signature(NamedTuple):
    bind: Callable[..., object]
    takes_closure_first: bool
    takes_loss: bool
    # torch's own steps use a closure for nothing but its result.
    may_use_closure: bool


def takes_closure_first(optimizer: Optimizer) -> bool:
    return all(_signature_of(type(m).step).takes_closure_first for m in members_of(optimizer))


def inner_arguments(
    optimizer: Optimizer, given: Arguments, loss: object, closure: Evaluated | None
) -> Arguments:
    if type(optimizer) is OptimizerList:
        each = (inner_arguments(member, given, loss, closure) for member in optimizer.members)
        return Arguments(tuple(each), {})
    signature = _signature_of(type(optimizer).step)
    args, kwargs = given
    stand_in = _stand_in(optimizer, closure) if closure and signature.may_use_closure else None
    # An optimizer that takes either may refuse both.
    if (
        signature.takes_loss
        and loss is not None
        and not (stand_in and closure and loss is closure.result)
    ):
        kwargs = {**kwargs, "loss": loss}
    if signature.takes_closure_first and (args or stand_in):
        args = (stand_in, *args)
    elif stand_in:
        kwargs = {**kwargs, "closure": stand_in}
    if not (args or kwargs):
        return NO_ARGUMENTS
    try:
        signature.bind(optimizer, *args, **kwargs)  # now, before the step is counted
    except TypeError as error:
        raise TypeError(f"{type(optimizer).__name__}.step(): {error}") from None
    return Arguments(args, kwargs)


def _stand_in(optimizer: Optimizer, closure: Evaluated) -> Callable[[], Any]:
    """For an optimizer that wants the loss. One that wants another gradient is found out."""
    params = [param for group in optimizer.param_groups for param in group["params"]]

    def describe() -> list[tuple[int, int]]:
        tensors = (t for param in params for t in (param, param.grad) if t is not None)
        return [(id(tensor), torch_internals.version_of(tensor)) for tensor in tensors]

    def result_again() -> Any:
        if not before or describe() != before.pop():
            raise TypeError(two_pass_refusal(optimizer, "by running its closure again"))
        return closure.result

    before = [describe()]  # good for one call
    return result_again


@functools.lru_cache(maxsize=16)
def _signature_of(step: Callable[..., Any]) -> _Signature:
    signature = inspect.signature(step)
    names = list(signature.parameters)[1:]
    first = signature.parameters[names[0]] if names else None
    return _Signature(
        bind=signature.bind,
        takes_closure_first=not first
        or first.name == "closure"
        or first.kind == first.VAR_POSITIONAL,
        takes_loss="loss" in names,
        may_use_closure="closure" in names and not torch_internals.is_torchs_own(step),
    )
