"""The table of tensors that one pass measures."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor import _native
from pymonitor.model import shards
from pymonitor.model.naming import Model, ModelReference, named_modules
from pymonitor.model.parameters import Parameters
from pymonitor.model.running_stats import ROWS_A_LAYER, RunningStats
from pymonitor.model.search import find_model, refer_weakly
from pymonitor.model.views import view_all


class Rows(NamedTuple):
    """Where each part of the table lies, and the names of its parameters and layers."""

    gradients: range  # one for each parameter
    running_stats: range  # several for each layer
    weights: range  # none, or one for each parameter
    parameter_names: tuple[str, ...]
    layer_names: tuple[str, ...]

    @classmethod
    def of(cls, parameters: tuple[str, ...], layers: tuple[str, ...], has_weights: bool) -> "Rows":
        stats = range(len(parameters), len(parameters) + ROWS_A_LAYER * len(layers))
        weights = range(stats.stop, stats.stop + has_weights * len(parameters))
        return cls(range(stats.start), stats, weights, parameters, layers)

    def describe(self, row: int) -> str:
        if row in self.gradients:
            return f"the gradient of {self.parameter_names[row]}"
        if row in self.weights:
            return self.parameter_names[self.weights.index(row)]
        layer = self.layer_names[self.running_stats.index(row) // ROWS_A_LAYER]
        return f"a running statistic of {layer}"


class TensorTable(NamedTuple):
    """It keeps the gradients alive, so it must not outlast its step."""

    rows: Rows
    views: _native.TensorList
    gradients: list[Tensor | None]
    device: torch.device | None  # `None` for several


class MeasuredModel:
    def __init__(
        self, optimizer: Optimizer, get_model: ModelReference, running_stats: RunningStats | None
    ) -> None:
        """With no `running_stats`, no buffer is protected, and so no layer gets a hook."""
        self._get_model, self._protects = get_model, running_stats is not None
        self.parameters = Parameters(optimizer, get_model)
        self.running_stats = running_stats or RunningStats()
        self._rows = Rows.of((), (), has_weights=False)
        self._found: ModelReference = lambda: None
        self._searched_count = 0  # of parameters
        self.find_modules()

    @property
    def module(self) -> Model | None:
        return self._get_model()

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        """As of the latest `find_modules`, which is much quicker than a walk."""
        return [(name, m) for name, reference in self._modules if (m := reference()) is not None]

    def find_modules(self) -> None:
        modules = named_modules(self.module)
        self._modules = [(name, weakref.ref(module)) for name, module in modules]
        if self._protects:
            self.running_stats.find_layers(modules + self._owners_of_parameters())

    def _owners_of_parameters(self) -> list[tuple[str, nn.Module]]:
        """With no model, or only a copy's outline of one, the buffers have to be searched for."""
        if isinstance(self.module, nn.Module):
            return []
        # A search takes as long as many steps, and some programs replace parameters all the time.
        if len(params := self.parameters.tensors) > self._searched_count:
            self._found = refer_weakly(find_model(params))
            # An optimizer may be unpickled before its model, so a copy searches on its first step.
            self._searched_count = len(params) if self.module is None else 0
        return named_modules(self._found())

    def tensors(self, with_weights: bool) -> TensorTable:
        parameters, stats = self.parameters, self.running_stats
        gradients = parameters.gradients()
        if stats.has_buffers:
            stats.gather()
        listed = [*gradients, *stats.measured]
        if with_weights:
            pairs = zip(parameters.tensors, gradients, strict=True)
            listed += [None if gradient is None else shards.local(p) for p, gradient in pairs]
        rows = self._rows
        is_current = rows.parameter_names is parameters.names and rows.layer_names is stats.names
        if not is_current or bool(rows.weights) != with_weights:
            self._rows = rows = Rows.of(parameters.names, stats.names, with_weights)
        views = view_all(listed, rows.describe)
        device = parameters.device if (first := views.first) is None else first.device
        return TensorTable(rows, views, gradients, None if views.is_mixed else device)
