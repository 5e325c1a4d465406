"""A parameter of the model gets gradients, and nothing updates it."""

import gc
import itertools
import operator
from collections import Counter
from collections.abc import Generator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor.checks.loop.helpers.readback import can_read, read
from pymonitor.checks.loop.helpers.torch_internals import (
    list_parameters,
    parameters_by_id,
    stored_values,
)
from pymonitor.checks.loop.helpers.view import (
    FOLLOW_UP,
    INTERVAL,
    Loop,
    LoopCheck,
    describe,
    first_of,
)
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.model.search import with_subclasses
from pymonitor.model.shards import local

CHECK = Check(
    code="not_in_optimizer",
    reads=("loop",),
    headline="some parameters are in no optimizer",
    advice="Add them, or freeze them",
    role="cause",
    precedence=50,
)

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# A gradient that has not changed in this many tries is left over from an earlier phase.
_TRIES = 3
_TORCHS_OWN = frozenset(vars(nn.Module()))
_LONGEST_LIST = 256  # a longer one holds data, and would be slow to search


def watch(loop: Loop) -> LoopCheck:
    if loop.module is None:
        return
    tries: Counter[int] = Counter()
    has_unregistered = bool(_unregistered(loop))
    while not (yield from _look(loop, tries, _unregistered(loop) if has_unregistered else {})):
        yield loop.until_next_look


def _look(
    loop: Loop, tries: Counter[int], unregistered: dict[str, Tensor]
) -> Generator[int, None, bool]:
    """True if it has found the mistake. The parameters are let go when it ends."""
    step = loop.step
    if not (candidates := [p for p in _outside(loop, unregistered) if tries[id(p)] < _TRIES]):
        return False
    tries.update(map(id, candidates))
    moved, idle = yield from _follow(loop, candidates)
    tries.update(dict.fromkeys(map(id, moved + idle), _TRIES))
    idle = idle and _not_set_aside(loop, idle)
    if not idle or _trains_something_else(loop, idle, bool(moved)):
        return False
    if idle := _in_no_optimizer(idle):
        _report(loop, step, idle, unregistered)
    return bool(idle)


def _report(loop: Loop, step: int, idle: list[Tensor], unregistered: dict[str, Tensor]) -> None:
    named = {id(param): name for name, param in unregistered.items()} | loop.names_by_id()
    names = [named.get(id(param), "a parameter that has been removed") for param in idle]
    message = (
        f"Gradients are computed for {describe(names)}, but no optimizer holds "
        f"{'them' if names[1:] else 'it'}, and the values have not changed. Build the optimizer "
        "after the model is complete, or call optimizer.add_param_group(). To freeze a parameter "
        "on purpose, call requires_grad_(False) on it, which also saves the work."
    )
    if unregistered.keys() & names:
        message += (
            " A plain list or dict hides its contents from model.parameters(): use nn.ModuleList, "
            "nn.ModuleDict or nn.ParameterList."
        )
    evidence = {"parameters": first_of(names), "count": len(names)}
    loop.reports.report(found(CHECK.code, "warning", step, message, **evidence))


def _unregistered(loop: Loop) -> dict[str, Tensor]:
    """The parameters that modules keep in plain lists and dicts, but for those in `eval()`."""
    params: dict[str, Tensor] = {}
    for path, module in loop.named_modules():
        for attribute, value in vars(module).items():
            if type(value) not in (list, tuple, dict) or attribute in _TORCHS_OWN:
                continue
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in itertools.islice(items, _LONGEST_LIST):
                if isinstance(item, nn.Parameter):
                    params[f"{path}.{attribute}[{key!r}]".lstrip(".")] = item
                elif isinstance(item, nn.Module) and item.training:
                    params.update(item.named_parameters(f"{path}.{attribute}[{key!r}]".lstrip(".")))
    registered = parameters_by_id(loop.module)
    return {name: param for name, param in params.items() if id(param) not in registered}


def _outside(loop: Loop, unregistered: dict[str, Tensor]) -> list[Tensor]:
    params, held = list_parameters(loop.module), loop.parameters.tensors
    params += unregistered.values()
    if len(params) == len(held) and all(map(operator.is_, params, held)):
        return []
    keys = set(map(id, held))
    outside = {id(p): p for p in params if id(p) not in keys and p.requires_grad and p.is_leaf}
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
        for tensor in (param, stored_values(gradient)):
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


def _trains_something_else(loop: Loop, idle: list[Tensor], have_others_moved: bool) -> bool:
    """Whether the optimizer trains master copies of the weights, or an input of the model."""
    in_model = parameters_by_id(loop.module)
    trained = loop.trained()
    others = [param for param in trained if id(param) not in in_model]
    if not others:
        return False
    is_copy = any((p.dtype, p.device) != (idle[0].dtype, idle[0].device) for p in others)
    return is_copy or have_others_moved or len(others) == len(trained)


def _in_no_optimizer(params: list[Tensor]) -> list[Tensor]:
    """Another optimizer may start late or step seldom. Searching the heap for it is slow."""
    kinds = set(with_subclasses(Optimizer))
    held = {
        id(param)
        for optimizer in gc.get_referrers(*kinds)
        if type(optimizer) in kinds
        for group in vars(optimizer).get("param_groups", ())
        for param in group.get("params", ())
    }
    return [param for param in params if id(param) not in held]
