"""Makes a wrapper behave as the optimizer inside it, for schedulers, trainers and hooks."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from pymonitor.backends.scalars import Scalar, capture_scalar
from pymonitor.compat import lightning
from pymonitor.model.optimizer_list import members_of
from pymonitor.torch_internals import initialize_base, is_unscaling

# What a GradScaler leaves on an optimizer for the length of its step.
SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


def read_scaling(optimizer: Optimizer) -> dict[str, Scalar]:
    return {
        name: capture_scalar(value, name)
        for name in SCALER_ATTRIBUTES
        if (value := vars(optimizer).get(name)) is not None
    }


class SupportsScaling:
    """True, except to Lightning, which would then neither unscale nor clip the gradients."""

    def __get__(self, wrapper: Any, kind: object = None) -> bool:
        if wrapper is None or not lightning.is_asking_about_scaling(sys._getframe().f_back):
            return True
        return bool(getattr(wrapper._inner, "_step_supports_amp_scaling", False))


def _inner_attribute(name: str) -> Any:
    # Never cached: the inner `load_state_dict` replaces these objects.
    return property(
        lambda wrapper: getattr(wrapper._inner, name),
        lambda wrapper, value: setattr(wrapper._inner, name, value),
    )


def _inner_hook(method: str) -> Any:
    def register(
        wrapper: "DelegatingOptimizer", hook: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> RemovableHandle:
        reference = weakref.ref(wrapper)

        def call_with_wrapper(inner: Optimizer, *hook_args: Any) -> Any:
            return hook(reference() or inner, *hook_args)

        handle: RemovableHandle = getattr(wrapper._inner, method)(
            call_with_wrapper, *args, **kwargs
        )
        return handle

    register.__name__, register.__doc__ = method, getattr(Optimizer, method).__doc__
    return register


class DelegatingOptimizer(Optimizer):
    state = _inner_attribute("state")
    defaults = _inner_attribute("defaults")

    register_step_pre_hook = _inner_hook("register_step_pre_hook")
    register_step_post_hook = _inner_hook("register_step_post_hook")
    register_state_dict_pre_hook = _inner_hook("register_state_dict_pre_hook")
    register_state_dict_post_hook = _inner_hook("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _inner_hook("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _inner_hook("register_load_state_dict_post_hook")

    def __init__(self, inner: Optimizer) -> None:
        self._inner = inner
        initialize_base(self)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = self._inner.param_groups
        if is_unscaling(sys._getframe().f_back):
            return [{**group, "params": list(map(_as_real, group["params"]))} for group in groups]
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._inner.param_groups = groups

    def __getattr__(self, name: str) -> Any:
        # Such as the `train` and `eval` of schedule-free optimizers.
        if name.startswith("_") or isinstance(getattr(type(self), name, None), property):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_inners(name):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_inners(name):
            delattr(self._inner, name)
        else:
            super().__delattr__(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._inner!r})"

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        # Accelerate looks for this parameter by name, and Horovod's method takes none.
        for member in members_of(self._inner):
            if set_to_none is None or not _takes_set_to_none(type(member).zero_grad):
                member.zero_grad()
            else:
                member.zero_grad(set_to_none=set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)

    def _is_inners(self, name: str) -> bool:
        is_own = name.startswith("_") or name in (*SCALER_ATTRIBUTES, *vars(self))
        return not (is_own or hasattr(type(self), name)) and hasattr(self._inner, name)


def _as_real(param: torch.Tensor) -> torch.Tensor:
    """A GradScaler takes no complex gradient, but can unscale one in place through a real view."""
    if not param.is_complex() or param.grad is None or param.grad.is_sparse:
        return param
    param.grad = param.grad.resolve_conj()
    real = torch.view_as_real(param.detach().resolve_conj())
    real.grad = torch.view_as_real(param.grad)
    return real


@functools.lru_cache(maxsize=16)
def _takes_set_to_none(zero_grad: Callable[..., None]) -> bool:
    return len(inspect.signature(zero_grad).parameters) > 1
