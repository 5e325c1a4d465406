"""A parameter of the model gets gradients, and nothing updates it."""

import gc
import operator
from collections import Counter
from collections.abc import Generator, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from pymonitor import torch_internals
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.loop.readback import can_read, read
from pymonitor.diagnosis.loop.view import FOLLOW_UP, INTERVAL, Loop, Watch, describe, first_of
from pymonitor.model.shards import local

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# A gradient that has not changed in this many tries is left over from an earlier phase.
_TRIES = 3


def watch(loop: Loop) -> Watch:
    if loop.module is None:
        return
    tries: Counter[int] = Counter()
    while True:
        step = loop.step
        if suspects := [param for param in _outside(loop) if tries[id(param)] < _TRIES]:
            tries.update(map(id, suspects))
            moved, idle = yield from _follow(loop, suspects)
            tries.update(dict.fromkeys(map(id, moved + idle), _TRIES))
            idle = idle and _not_set_aside(loop, idle)
            if idle and not _has_stand_ins(loop, idle, bool(moved)) and (idle := _unheld(idle)):
                break
        yield loop.until_next_look
    named = loop.names_by_id()
    names = [named.get(id(param), "a parameter that has been removed") for param in idle]
    message = (
        f"Gradients are computed for {describe(names)}, but no optimizer holds "
        f"{'them' if names[1:] else 'it'}, and the values have not changed. Build the optimizer "
        "after the model is complete, or call optimizer.add_param_group(). To freeze a parameter "
        "on purpose, call requires_grad_(False) on it, which also saves the work."
    )
    evidence = {"parameters": first_of(names), "count": len(names)}
    loop.reports.report(found("not_in_optimizer", "warning", step, message, **evidence))


def _outside(loop: Loop) -> list[Tensor]:
    params, held = torch_internals.list_parameters(loop.module), loop.parameters.tensors
    if len(params) == len(held) and all(map(operator.is_, params, held)):
        return []
    keys = set(map(id, held))
    outside = {id(p): p for p in params if id(p) not in keys and p.requires_grad}
    return [param for param in outside.values() if param.grad is not None]


def _follow(
    loop: Loop, params: list[Tensor]
) -> Generator[int, None, tuple[list[Tensor], list[Tensor]]]:
    """Those that something updates, and those of which only the gradient changes.

    It goes by values, since an update through `.data` leaves no other trace.
    """
    params = [p for p in params if can_read(local(p)) and p.device == params[0].device]
    if not params:
        return [], []
    before = _checksums(params)
    yield FOLLOW_UP if loop.age else INTERVAL
    if any(param.device != before.device for param in params):
        return [], []
    has_gradient = [param.grad is not None for param in params]
    changed = yield from read(_checksums(params) != before)
    rows = list(zip(params, has_gradient, changed[::2], changed[1::2], strict=True))
    moved = [param for param, _, has_moved, _ in rows if has_moved]
    return moved, [param for param, has, has_moved, is_new in rows if has and is_new > has_moved]


def _checksums(params: list[Tensor]) -> Tensor:
    sums = []
    for param in params:
        gradient = param if param.grad is None else param.grad
        for tensor in (param, torch_internals.stored_values(gradient)):
            # Of the bits, since a sum of floats would round a small update away.
            kind = _INTEGERS.get(tensor.element_size(), torch.int64)
            bits = local(tensor).detach().resolve_conj().contiguous().view(-1).view(kind)
            sums.append(bits.sum(dtype=kind).long())
    return torch.stack(sums)


def _not_set_aside(loop: Loop, params: list[Tensor]) -> list[Tensor]:
    """A part that alone is in `eval()`, such as a teacher, is not meant to be trained."""
    modules = [module for _, module in loop.named_modules()]
    if not any(module.training for module in modules):
        return params
    aside = {id(p) for m in modules if not m.training for p in m.parameters(recurse=False)}
    return [param for param in params if id(param) not in aside]


def _has_stand_ins(loop: Loop, idle: list[Tensor], have_others_moved: bool) -> bool:
    """Whether the optimizer trains master copies of the weights, or an input of the model."""
    in_model = torch_internals.parameters_by_id(loop.module)
    trained = loop.trained()
    others = [param for param in trained if id(param) not in in_model]
    if not others:
        return False
    is_copy = any((p.dtype, p.device) != (idle[0].dtype, idle[0].device) for p in others)
    return is_copy or have_others_moved or len(others) == len(trained)


def _unheld(params: list[Tensor]) -> list[Tensor]:
    """Another optimizer may start late or step seldom. Searching the heap for it is slow."""
    kinds = set(_family(Optimizer))
    held = {
        id(param)
        for optimizer in gc.get_referrers(*kinds)
        if type(optimizer) in kinds
        for group in vars(optimizer).get("param_groups", ())
        for param in group.get("params", ())
    }
    return [param for param in params if id(param) not in held]


def _family(kind: type[Optimizer]) -> Iterator[type[Optimizer]]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _family(subclass)
