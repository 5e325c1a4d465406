"""Reads the verdict and branches on the host, which works for any optimizer."""

from typing import Any

import torch

from pymonitor.backends import devices
from pymonitor.backends.verdict import HostVerdict, Verdict
from pymonitor.model.parameters import Parameters
from pymonitor.model.table import TensorTable
from pymonitor.torch_internals import note_step_call
from pymonitor.updaters.inner import InnerOptimizer, Update

_TINY = 2.0**-100


class UnguardedUpdater:
    """Takes the step whatever the verdict, which it therefore need not wait for."""

    obstacle: str | None = None

    def __init__(self, inner: InnerOptimizer) -> None:
        self._inner = inner

    def apply(self, verdict: Verdict, tensors: TensorTable, update: Update) -> Any:
        return self._inner.step(update)

    def capture_obstacle(self, tensors: TensorTable) -> str | None:
        return None


class HostUpdater:
    def __init__(self, inner: InnerOptimizer, parameters: Parameters, obstacle: str | None = None):
        self._inner, self._parameters, self.obstacle = inner, parameters, obstacle

    def apply(self, verdict: Verdict, tensors: TensorTable, update: Update) -> Any:
        known = verdict if type(verdict) is HostVerdict else verdict.read()
        if known.skips:
            for member in self._inner.members:
                note_step_call(member)
            return None
        return self._update(tensors, known.divisor, update)

    def capture_obstacle(self, tensors: TensorTable) -> str | None:
        return self.obstacle

    def _update(self, tensors: TensorTable, divisor: float, update: Update) -> Any:
        if divisor != 1:
            self._scale_gradients(tensors, 1 / divisor)
        return self._inner.step(update)

    @torch.no_grad()
    def _scale_gradients(self, tensors: TensorTable, factor: float) -> None:
        for param in () if tensors.views.is_plain else self._parameters.tensors:
            # An expanded gradient cannot be written in place.
            gradient = param.grad
            if gradient is not None and gradient.layout == torch.strided and 0 in gradient.stride():
                param.grad = gradient.clone()
        if gradients := [g for g in self._parameters.gradients() if g is not None]:
            # The factor for a huge norm is below float32's range.
            for part in (factor / _TINY, _TINY) if factor < _TINY else (factor,):
                # A Python number would be wrapped in a new tensor for every gradient.
                scalar = torch.tensor(part, dtype=torch.float64, device=devices.HOST)
                torch._foreach_mul_(gradients, scalar)
