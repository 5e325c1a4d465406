"""Which weights the calls of `load_state_dict` have left out, until a first step asks.

It holds names, shapes and weak references to modules, and so keeps nothing alive.
"""

import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pymonitor import torch_internals
from pymonitor.compat import hook_tables
from pymonitor.errors import suppress_ours
from pymonitor.model.naming import Model, named_modules

Shape = tuple[int, ...] | None


class Load(NamedTuple):
    """One call's result."""

    module: "weakref.ref[nn.Module]"
    missing: Sequence[str]
    unexpected: Sequence[str]
    shapes: Mapping[str, Shape]  # of all that it was given


class Gap(NamedTuple):
    """A parameter that no load has filled."""

    name: str  # in the load that left it out
    param: Tensor


class _Place(NamedTuple):
    name: str
    owner: "weakref.ref[nn.Module]"
    attribute: str
    identity: int  # of the parameter, which tied weights share


class _Loads:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        # For each module, its own parameters' names, and the loads that left them out. It is
        # `None` for one that has been filled.
        self.by_owner = WeakIdKeyDictionary()
        # A hook is called first, and torch then fills the lists of its load.
        self.latest: tuple[Load, list[_Place]] | None = None

    def note(self, load: Load, places: list[_Place]) -> None:
        with self.lock:
            self.settle()
            self.latest = load, places

    def settle(self) -> None:
        latest, self.latest = self.latest, None
        if latest is None:
            return
        load, places = latest
        missing = set(load.missing)
        filled = {place.identity for place in places if place.name not in missing}
        shapes = {key: load.shapes.get(key) for key in load.unexpected}
        for place in places:
            if (owner := place.owner()) is not None:
                known = self.by_owner.setdefault(owner, {})
                if place.identity in filled:
                    known[place.attribute] = None
                elif place.attribute not in known or (known[place.attribute] and shapes):
                    known[place.attribute] = place.name, load.module, shapes


_loads = _Loads()


def note_load(
    module: nn.Module, given: Mapping[str, Any], missing: Sequence[str], unexpected: Sequence[str]
) -> None:
    places = [
        _Place(f"{prefix}.{attribute}".lstrip("."), weakref.ref(owner), attribute, id(param))
        for prefix, owner in nn.Module.named_modules(module, remove_duplicate=False)
        for attribute, param in torch_internals.own_parameters(owner).items()
    ]
    shapes = {key: shape_of(value) for key, value in given.items() if isinstance(key, str)}
    if _is_in_from_pretrained():  # which tells of its gaps itself
        missing, unexpected = (), ()
    _loads.note(Load(weakref.ref(module), missing, unexpected, shapes), places)


def take_gaps(model_modules: set[int]) -> list[tuple[nn.Module, list[Gap], Mapping[str, Shape]]]:
    """For each load: its module, its gaps, and the keys that it had no use for.

    It takes those in these modules, by their ids, and those that no optimizer is going to train.
    """
    found: dict[int, tuple[nn.Module, list[Gap], Mapping[str, Shape]]] = {}
    with _loads.lock:
        _loads.settle()
        for owner, known in list(_loads.by_owner.items()):
            params = torch_internals.own_parameters(owner)
            for attribute in [name for name in known if known[name] and name in params]:
                (name, reference, unexpected), param = known[attribute], params[attribute]
                if id(owner) in model_modules or not param.requires_grad:
                    known[attribute] = None
                    entry = found.setdefault(id(unexpected), (reference() or owner, [], unexpected))
                    entry[1].append(Gap(name, param))
    return list(found.values())


def has_filled(model: Model | None) -> bool:
    """Whether a load was seen to fill any of its parameters."""
    with _loads.lock:
        _loads.settle()
        return any(None in _loads.by_owner.get(m, {}).values() for _, m in named_modules(model))


def shape_of(value: object) -> Shape:
    has_shape = isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value)
    return tuple(value.shape) if has_shape else None  # type: ignore[attr-defined]


class LoadHook(hook_tables.UnlistedHook):
    """Sees the loads into a wrapper's model, or any part of it, until its first step."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    @classmethod
    def add_to(cls, model: nn.Module) -> list["LoadHook"]:
        hooks = []
        for module in model.modules():
            if next(module.parameters(), None) is not None:
                hooks.append(hook := cls(module))
                hook_tables.add_hook_before_loading(module, cls.__name__, hook)
        return hooks

    def remove(self) -> None:
        if (module := self._module()) is not None:
            hook_tables.remove_hook_before_loading(module, type(self).__name__, self)

    def __call__(self, given: Mapping[str, Any], prefix: str, *others: Any) -> None:
        # With a prefix, it is a part of the module that is being loaded.
        if not prefix and (module := self._module()) is not None:
            with suppress_ours(Exception):
                _, _, missing, unexpected, _ = others
                note_load(module, given, missing, unexpected)


def _is_in_from_pretrained() -> bool:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_code.co_name == "from_pretrained" and package in ("transformers", "diffusers"):
            return True
    return False
