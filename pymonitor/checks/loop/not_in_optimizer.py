"""A parameter of the model gets gradients, and nothing updates it. If that is true of the whole
model, the optimizer was left on an old one.

A backbone that is frozen only by leaving it out of the optimizer is reported, since
`requires_grad_(False)` would save its backward pass. A layer outside the model is not seen.
"""

import gc
import itertools
import operator
import weakref
from collections import Counter
from collections.abc import Generator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor.capture.hooks import hookable_modules
from pymonitor.checks.loop.helpers.modes import is_training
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
from pymonitor.model.naming import clean_name, unwrapped
from pymonitor.model.search import find_model, instances_of, with_subclasses
from pymonitor.model.shards import local
from pymonitor.torch_internals import count_autograd_nodes, version_of

CHECK = Check(
    code="not_in_optimizer",
    reads=("loop",),
    headline="some parameters are in no optimizer",
    advice="Add them, or freeze them",
    kinds={"old_model": ("the optimizer was left on an old model", "Make the optimizer again")},
    role="cause",
    precedence=50,
)

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# A gradient that has not changed in this many tries is left over from an earlier phase.
_TRIES = 3
_TORCHS_OWN = frozenset(vars(nn.Module()))
_LONGEST_LIST = 256  # a longer one holds data, and would be slow to search


def watch(loop: Loop) -> LoopCheck:
    tries: Counter[int] = Counter()
    has_unregistered, searches = bool(_unregistered(loop)), 0
    while True:
        latest = _LatestGradient(loop)
        if (yield from _look(loop, tries, _unregistered(loop) if has_unregistered else {})):
            return
        yield loop.until_next_look if loop.age else 1
        if searches < _TRIES and latest.has_missed_a_pass():
            searches += 1
            if (yield from _look_for_new_model(loop)):
                return


class _LatestGradient:
    """That of the last parameter with one. A backward pass replaces it or adds to it."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._nodes = loop, count_autograd_nodes()
        gradient = self._find()
        self._was = None if gradient is None else (weakref.ref(gradient), version_of(gradient))

    def has_missed_a_pass(self) -> bool:
        """Whether some model has run since, and has left this gradient as it was."""
        if count_autograd_nodes() == self._nodes:
            return False
        if (gradient := self._find()) is None or self._was is None:
            return gradient is None
        return self._was[0]() is gradient and self._was[1] == version_of(gradient)

    def _find(self) -> Tensor | None:
        gradients = (param.grad for param in reversed(self._loop.parameters.tensors))
        return next((gradient for gradient in gradients if gradient is not None), None)


def _look_for_new_model(loop: Loop) -> Generator[int, None, bool]:
    """True if another model gets all the gradients, and nothing updates that."""
    step, own = loop.step, list(loop.parameters.tensors)
    # If the optimizer was given that model, the check of no_gradient says so.
    known = {*map(id, own), *parameters_by_id(loop.module)}
    others = {
        id(param): param
        for module in instances_of(with_subclasses(nn.Module))
        for param in vars(module).get("_parameters", {}).values()
        if param is not None and id(param) not in known and param.is_leaf and param.grad is not None
    }
    if not others:
        return False
    own_calls: list[None] = []
    with loop.hooks(__name__) as hooks:
        for module in () if loop.module is None else hookable_modules(loop.module):
            hooks.around_forward(module, lambda *_: own_calls.append(None))
        changes = yield from _follow([*others.values(), *own], FOLLOW_UP)
    if own_calls:
        return False  # its output is cut off from the loss, which no_gradient tells of
    if any(id(param) not in others for param in changes.new_gradient):
        return False  # such as a CUDA graph's, which is written with no trace on the host
    if any(id(param) in others for param in changes.moved):
        return False  # it is another network's turn
    if not (idle := _in_no_optimizer(changes.idle)) or (found_model := find_model(idle)) is None:
        return False
    model, keys = unwrapped(found_model), set(map(id, idle))
    if not is_training(found_model):
        return False  # such as a teacher, or the network of a perceptual loss
    names = [clean_name(name) for name, param in model.named_parameters() if id(param) in keys]
    message = (
        "The optimizer was left on an old model: it holds none of the parameters of the "
        f"{type(model).__name__} that runs and gets the gradients, so that is not "
        "trained. This happens when the model is made again after the optimizer, as by running a "
        "notebook's cell again, or is copied or replaced. Make the optimizer again, from the new "
        "model's parameters."
    )
    loop.is_on_old_model = True
    evidence = {"kind": "old_model", "parameters": first_of(names), "count": len(idle)}
    loop.reports.report(found(CHECK.code, "error", step, message, **evidence))
    return True


def _look(
    loop: Loop, tries: Counter[int], unregistered: dict[str, Tensor]
) -> Generator[int, None, bool]:
    """True if it has found the mistake. The parameters are let go when it ends."""
    step = loop.step
    if not (candidates := [p for p in _outside(loop, unregistered) if tries[id(p)] < _TRIES]):
        return False
    tries.update(map(id, candidates))
    changes = yield from _follow(candidates, FOLLOW_UP if loop.age else INTERVAL)
    moved, idle = changes.moved, changes.idle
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


class _Changes(NamedTuple):
    moved: list[Tensor]
    new_gradient: list[Tensor]

    @property
    def idle(self) -> list[Tensor]:
        """Those of which only the gradient has changed."""
        moved = set(map(id, self.moved))
        return [param for param in self.new_gradient if id(param) not in moved]


def _follow(params: list[Tensor], steps: int) -> Generator[int, None, _Changes]:
    """It goes by values, since an update through `.data` leaves no other trace."""
    params = [p for p in params if can_read(local(p)) and p.device == params[0].device]
    if not params:
        return _Changes([], [])
    before = _checksums(params)
    yield steps
    if any(param.device != before.device for param in params):
        return _Changes([], [])
    has_gradient = [param.grad is not None for param in params]
    changed = yield from read(_checksums(params) != before)
    is_new = map(operator.mul, has_gradient, changed[1::2])
    return _Changes(*(list(itertools.compress(params, each)) for each in (changed[::2], is_new)))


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
