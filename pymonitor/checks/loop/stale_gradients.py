"""Gradients are not cleared between steps, so each update uses the sum of all so far.

Any way of clearing counts, and so does accumulating micro-batches into one step. It does not work
under FSDP, or under compiled autograd, where no hook is added to a parameter.
"""

from collections.abc import Generator

import torch
from torch import Tensor

from pymonitor.capture.hooks import can_hook
from pymonitor.checks.loop.helpers.readback import can_read, read
from pymonitor.checks.loop.helpers.view import FOLLOW_UP, Loop, LoopCheck
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.torch_internals import base_of, version_of

CHECK = Check(
    code="stale_gradients",
    reads=("loop",),
    headline="gradients are not cleared between steps",
    advice="Call zero_grad() each step",
    role="cause",
    precedence=30,
)


def watch(loop: Loop) -> LoopCheck:
    if hasattr(loop.optimizer, "gradient_state"):
        return  # Accelerate's wrapper is stepped on every micro-batch, and accumulates by itself
    versions: list[int | None] = []
    while True:
        step, earlier, versions = loop.step, versions, loop.gradient_versions()
        probe = None if versions == earlier else _most_written(loop)
        if probe is not None and (yield from _stays_uncleared(loop, probe)):
            break
        yield loop.until_next_look if loop.age else 1  # the first step cannot show it
    name = loop.names_by_id().get(id(probe), "a parameter")
    message = (
        f"The gradient of {name} was not cleared between steps, {FOLLOW_UP} times in a row, so "
        "each update uses the sum of the earlier gradients too. Call optimizer.zero_grad() once "
        "for each optimizer.step(). If you call zero_grad() on a model or on another optimizer, "
        "check that it covers this parameter."
    )
    loop.reports.report(found(CHECK.code, "warning", step, message, parameter=name))


def _most_written(loop: Loop) -> Tensor | None:
    """A stale gradient's version grows with every step, while a new one's starts over."""
    versions = loop.gradient_versions()
    if not (most := max(filter(None, versions), default=0)):
        return None
    params = (p for p, v in zip(loop.parameters.tensors, versions, strict=True) if v == most)
    return param if can_hook(param := min(params, key=Tensor.numel)) and can_read(param) else None


def _stays_uncleared(loop: Loop, param: Tensor) -> Generator[int, None, bool]:
    holds_values: list[Tensor] = []
    for _ in range(FOLLOW_UP):
        between = _GradientBetweenSteps(param)
        with loop.hooks(__name__) as hooks:
            hooks.before_accumulating(param, between.before_backward)
            hooks.after_accumulating(param, between.after_backward)
            loop.after_update = hooks.guarded(between.begin)
            try:
                yield 1
            finally:
                loop.after_update = None
        if hooks.is_cut_short or not between.may_be_uncleared():
            return False
        holds_values += between.holds_values
    return all((yield from read(torch.stack(holds_values))))


class _GradientBetweenSteps:
    """What happens to one gradient between two steps.

    Every backward pass must find it uncleared, since the first may be another optimizer's, whose
    contribution is then thrown away. Only its values can show a `.data.zero_()`.
    """

    def __init__(self, param: Tensor) -> None:
        self._param = param
        self._identity = self._version = 0
        self._is_cleared = self._has_accumulated = False
        self.holds_values: list[Tensor] = []

    def begin(self) -> None:
        if (gradient := self._param.grad) is not None:
            self._identity, self._version = id(gradient), version_of(gradient)

    def before_backward(self) -> None:
        gradient = self._param.grad
        if self._is_cleared or gradient is None or not can_read(gradient):
            self._is_cleared = True
        # Views of one of DDP's buckets share a version.
        elif self.holds_values or base_of(gradient) is not None or self._is_untouched(gradient):
            self.holds_values.append(gradient.detach().any())
        else:
            self._is_cleared = True

    def after_backward(self) -> None:
        self._has_accumulated = True  # which torch.autograd.grad does not

    def may_be_uncleared(self) -> bool:
        is_same = id(self._param.grad) == self._identity and not self._is_cleared
        return is_same and self._has_accumulated and bool(self.holds_values)

    def _is_untouched(self, gradient: Tensor) -> bool:
        return (id(gradient), version_of(gradient)) == (self._identity, self._version)
