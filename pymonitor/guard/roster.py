"""The parameters that an optimizer holds, and their names."""

import operator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


class Roster:
    def __init__(self, optimizer: Optimizer, model: nn.Module | None) -> None:
        self._optimizer = optimizer
        self._model = model
        self._listed: list[Tensor] = []
        self.params: list[Tensor] = []
        self.names: tuple[str, ...] = ()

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
        return True

    @property
    def has_duplicates(self) -> bool:
        return len(self._listed) != len(self.params)

    def describe_gradient(self, index: int) -> str:
        return f"the gradient of {self.names[index]}"


def clean_name(name: str) -> str:
    """Drops the parts of a path that wrappers add, so that logs do not depend on them."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


_WRAPPER_PARTS = ("_orig_mod", "_checkpoint_wrapped_module")


def _name_params(groups: list[dict[str, Any]], model: nn.Module | None) -> dict[Tensor, str]:
    in_model = {} if model is None else {p: clean_name(n) for n, p in model.named_parameters()}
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
