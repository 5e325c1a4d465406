"""What the wrapped optimizer's own `step` is given."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.optim import Optimizer

from pymonitor import torch_internals
from pymonitor.guard.eligibility import two_pass_refusal
from pymonitor.model.optimizer_list import OptimizerList, members_of
from pymonitor.updaters.inner import Update


class Evaluated(NamedTuple):
    """The user's closure, which has already run."""

    result: Any


class StepSignature(NamedTuple):
    bind: Callable[..., object]
    takes_closure_first: bool
    needs_other_first: bool  # so that even a callable is no closure there
    takes_loss: bool
    # torch's own steps use a closure for nothing but its result.
    may_use_closure: bool


def is_closure(optimizer: Optimizer, first_argument: object) -> bool:
    """Whether the first argument of the wrapper's `step` is meant as a closure."""
    signatures = [signature_of(type(member).step) for member in members_of(optimizer)]
    if callable(first_argument):
        return not any(signature.needs_other_first for signature in signatures)
    return all(signature.takes_closure_first for signature in signatures)


def prepare_update(
    optimizer: Optimizer,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    loss: object,
    closure: Evaluated | None,
) -> Update:
    kind = type(optimizer)
    if kind is OptimizerList:
        members = members_of(optimizer)
        updates = [prepare_update(member, args, kwargs, loss, closure) for member in members]
        return (lambda: optimizer.step(*updates)) if any(updates) else None  # type: ignore[arg-type]
    signature = signature_of(kind.step)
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
        return None
    try:
        signature.bind(optimizer, *args, **kwargs)  # now, before the step is counted
    except TypeError as error:
        raise TypeError(f"{kind.__name__}.step(): {error}") from None
    return functools.partial(optimizer.step, *args, **kwargs)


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
def signature_of(step: Callable[..., Any]) -> StepSignature:
    signature = inspect.signature(step)
    names = list(signature.parameters)[1:]
    first = signature.parameters[names[0]] if names else None
    takes_closure_first = not first or "closure" in first.name or first.kind == first.VAR_POSITIONAL
    is_needed = first and first.default is first.empty and first.kind < first.VAR_POSITIONAL
    return StepSignature(
        bind=signature.bind,
        takes_closure_first=takes_closure_first,
        needs_other_first=bool(is_needed) and not takes_closure_first and names[0] != "loss",
        takes_loss="loss" in names,
        may_use_closure="closure" in names and not torch_internals.is_torchs_own(step),
    )
