"""The parameters that an optimizer holds, and their names."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor import devices, shards
from pymonitor.naming import Model, clean_name, named_modules, unwrapped


class Roster:
    def __init__(self, optimizer: Optimizer, model: Model | None) -> None:
        self._optimizer = optimizer
        self._model = model
        self._listed: list[Tensor] = []
        self.params: list[Tensor] = []
        self.names: tuple[str, ...] = ()
        self.has_dtensors = False

    def refresh(self) -> bool:
        """Follows groups that were added and parameters that were swapped. True on a change."""
        groups = self._optimizer.param_groups
        listed: list[Tensor] = []
        for group in groups:
            listed += group["params"]
        if len(listed) == len(self._listed) and all(map(operator.is_, listed, self._listed)):
            return False
        # A parameter listed twice has one gradient, to be counted and clipped once.
        names = _name_params(groups, self._model)
        self._listed, self.params, self.names = listed, list(names), tuple(names.values())
        self.has_dtensors = any(map(shards.is_dtensor, listed))
        return True

    @property
    def has_duplicates(self) -> bool:
        return len(self._listed) != len(self.params)

    @property
    def device(self) -> torch.device:
        """The first parameter's."""
        return self.params[0].device if self.params else devices.HOST

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        names = _name_params(self._optimizer.param_groups, self._model)
        return [(name, param) for param, name in names.items()]

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        return [] if self._model is None else named_modules(self._model)

    def gradients(self) -> list[Tensor | None]:
        if self.has_dtensors:
            return list(map(shards.local_gradient, self.params))
        return [param.grad for param in self.params]


def _name_params(groups: list[dict[str, Any]], model: Model | None) -> dict[Tensor, str]:
    named = () if model is None else unwrapped(model).named_parameters()
    in_model = {param: clean_name(name) for name, param in named}
    names: dict[Tensor, str] = {}
    taken: set[str] = set()
    for group_index, group in enumerate(groups):
        given = dict(enumerate(group.get("param_names", ())))
        for index, param in enumerate(group["params"]):
            if param in names:
                continue
            position = f"group{group_index}.param{index}"
            name = in_model.get(param) or clean_name(given.get(index, position))
            names[param] = f"{name} ({position})" if name in taken else name
            taken.add(name)
    return names
