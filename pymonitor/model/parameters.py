"""The parameters that an optimizer holds, and their names."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pymonitor.model import shards
from pymonitor.model.naming import Model, ModelReference, clean_name, unwrapped

_gradient_of = operator.attrgetter("grad")


class Parameters:
    """`tensors`, `names` and `meshes` run side by side. A plain tensor's mesh is `None`."""

    partition = ""  # how the gradients are cut among the ranks, where the tensors do not show it

    def __init__(self, optimizer: Optimizer, get_model: ModelReference = lambda: None) -> None:
        self._optimizer, self._get_model = optimizer, get_model
        self._adopt([param for group in optimizer.param_groups for param in group["params"]])

    def refresh(self) -> bool:
        """Follows groups that were added and parameters that were swapped. True on a change."""
        listed: list[Tensor] = []
        for group in self._optimizer.param_groups:
            listed += group["params"]
        if len(listed) == len(self._listed) and all(map(operator.is_, listed, self._listed)):
            return False
        self._adopt(listed)
        return True

    @property
    def device(self) -> torch.device:
        """The first parameter's."""
        return self.tensors[0].device if self.tensors else torch.device("cpu")

    def group_numbers(self) -> dict[Tensor, int]:
        groups = enumerate(self._optimizer.param_groups)
        return {param: number for number, group in groups for param in group["params"]}

    def named_now(self) -> list[tuple[str, Tensor]]:
        names = _name_params(self._optimizer.param_groups, self._get_model())
        return [(name, param) for param, name in names.items()]

    def gradients(self) -> list[Tensor | None]:
        """This rank's share of each."""
        if self.has_dtensors:
            return shards.local_gradients(self.tensors)
        return list(map(_gradient_of, self.tensors))

    def _adopt(self, listed: list[Any]) -> None:
        # A parameter listed twice has one gradient, to be counted and clipped once.
        self.name_of = _name_params(self._optimizer.param_groups, self._get_model())
        self.tensors, self.names = list(self.name_of), tuple(self.name_of.values())
        self.meshes = [p.device_mesh if shards.is_dtensor(p) else None for p in self.tensors]  # type: ignore[attr-defined]
        self.has_dtensors = any(mesh is not None for mesh in self.meshes)
        self.has_duplicates = len(listed) != len(self.tensors)
        self._listed = listed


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
