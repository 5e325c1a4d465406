"""Decides when a step looks at the weights, and what at."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pymonitor import _native
from pymonitor.backends.base import Backend
from pymonitor.backends.measurement import Measurement
from pymonitor.backends.weight_check import WeightCheck
from pymonitor.backends.weight_stats import WeightContext
from pymonitor.distributed.ranks import Ranks
from pymonitor.model.optimizer_list import members_of
from pymonitor.model.parameters import Parameters
from pymonitor.model.rates import read_rates
from pymonitor.model.table import TensorTable
from pymonitor.model.weights import Weights

_16_BIT = (torch.float16, torch.bfloat16)


class WeightChecks:
    def __init__(self, optimizer: Optimizer, parameters: Parameters) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._has_16_bit_weights = True  # until a check has seen them
        self._weights: Weights | None = None

    def begin(
        self, step: int, measured: Measurement, tensors: TensorTable, backend: Backend, ranks: Ranks
    ) -> None:
        """Under a graph only the device knows the step, so it turns the kernels on and off."""
        has_graph = measured.inputs.is_captured or backend.is_captured
        if step >= 3 and step % _native.WeightSchedule.OFTEN and not has_graph:
            return
        is_replicated = ranks.replicated(measured.rows, backend.device)
        schedule = _native.WeightSchedule(
            any(is_replicated), self._has_16_bit_weights and not has_graph
        )
        if not (has_graph or schedule.is_due(step)):
            return
        self._weights = Weights(self._parameters, backend.gradient_device)
        weights = self._weights.before_update()
        # A graph's learning rate can change with no word to us.
        rates, is_below = ({}, False) if measured.inputs.is_captured else _rates(self._optimizer)
        listed = [rates.get(id(param), 0.0) for param in self._parameters.tensors]
        dtypes = [
            _dtype_name(w.dtype) if r and w is not None else None
            for w, r in zip(weights, listed, strict=True)
        ]
        gradients = [g if r else None for g, r in zip(tensors.gradients, listed, strict=True)]
        # Also at a rate of 0, with which a warm-up begins.
        self._has_16_bit_weights = bool(rates) and any(
            weight is not None and weight.dtype in _16_BIT for weight in weights
        )
        check = WeightCheck(schedule, WeightContext(is_replicated, dtypes, listed, is_below))
        backend.check_weights(check, weights, self._weights.matching(gradients))
        measured.weight_check = check

    def finish(self, measured: Measurement, backend: Backend, sees_update: bool) -> None:
        """The step's record waits for this, so it must follow even an update that has raised."""
        check, weights, self._weights = measured.weight_check, self._weights, None
        assert check is not None
        assert weights is not None
        try:
            unread: list[Tensor | None] = [None] * len(check.weights)
            backend.check_weights(check, weights.after_update() if sees_update else unread, [])
        finally:
            backend.publish(measured)
            check.release()


def _rates(optimizer: Optimizer) -> tuple[dict[int, float], bool]:
    """By each parameter's id, and whether a scheduler holds any below what it was given."""
    rates: dict[int, float] = {}
    is_below = False
    members = (each for each in members_of(optimizer) if _rounds_updates_away(each.__class__.step))
    groups = [group for member in members for group in member.param_groups]
    for group, rate, initial in zip(
        groups, read_rates(groups), read_rates(groups, "initial_lr"), strict=True
    ):
        rates.update(dict.fromkeys(map(id, group["params"]), rate or 0.0))
        is_below |= (rate or 0.0) < 0.99 * (initial or 0.0)
    return rates, is_below


@functools.lru_cache(maxsize=16)
def _rounds_updates_away(step: Any) -> bool:
    """Others may keep the remainder, or round at random. RAdam has a warm-up of its own."""
    module = getattr(inspect.unwrap(step), "__module__", None) or ""
    return module.startswith("torch.optim.") and module != "torch.optim.radam"


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
