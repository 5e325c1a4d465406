"""Whether a model is in `train()` mode. It is asked before any check has been imported."""

from typing import cast

from torch import nn

from pymonitor.model.naming import unwrapped


def is_training(model: nn.Module | None) -> bool:
    if model is None:
        return True
    # Nobody sets the mode of DDP's wrapper, or of a list that only gathers the networks.
    root = cast(nn.Module, unwrapped(model))
    parts = list(root.children()) if isinstance(root, nn.ModuleList | nn.ModuleDict) else []
    return any(part.training for part in parts or [root])
