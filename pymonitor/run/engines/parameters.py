"""The model's parameters that an engine trains, in the place of its optimizer's flat buffers."""

from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from pymonitor.compat import deepspeed
from pymonitor.distributed.collectives import world_size
from pymonitor.model.parameters import Parameters
from pymonitor.model.search import refer_weakly


class EngineParameters(Parameters):
    """Attributes:
    shares: This rank's share of each of ZeRO's gradients, for the length of a measurement.
    """

    def __init__(self, engine: deepspeed.Engine) -> None:
        self._engine, self._device = engine, torch.device(engine.device)
        self.shares: list[Tensor | None] | None = None
        groups: list[dict[str, Any]] = [{"params": params} for params in engine.groups()]
        self._view = cast(Optimizer, SimpleNamespace(param_groups=groups))
        super().__init__(self._view, refer_weakly(engine.model))
        if not engine.has_weights:
            # These have the true shapes, and count as absent wherever values would be read.
            for group in groups:
                group["param_names"] = [self.name_of[param] for param in group["params"]]
                group["params"] = list(map(_without_values, group["params"]))
            super().refresh()
        if engine.is_partitioned:
            self.partition = f"shards {world_size()} of ZeRO-{engine.stage}"

    @property
    def device(self) -> torch.device:
        return self._device

    def refresh(self) -> bool:
        if self._engine.is_partitioned:  # ZeRO's are fixed
            return False
        self._view.param_groups = [{"params": params} for params in self._engine.groups()]
        return super().refresh()

    def gradients(self) -> list[Tensor | None]:
        if not self._engine.is_partitioned:
            return super().gradients()
        return self.shares or [None] * len(self.tensors)


class MasterWeights(Parameters):
    """Side by side with those, for the weight checks. A 16-bit copy would hide a small update."""

    def __init__(self, engine: deepspeed.Engine) -> None:
        self._engine = engine

    @property
    def tensors(self) -> list[Tensor]:  # type: ignore[override]
        """Found anew, since offloading moves them. One that needs no gradient counts as absent."""
        params = (param for group in self._engine.groups() for param in group)
        masters = dict(zip(params, self._engine.masters(), strict=True))
        return [
            torch.empty(0)
            if master is None
            else master.detach().requires_grad_(param.requires_grad)
            for param, master in masters.items()
        ]


class WithBuffers:
    """Stands for an optimizer whose groups are empty between steps, for a resume to be compared."""

    def __init__(self, optimizer: Optimizer, engine: deepspeed.Engine) -> None:
        self._optimizer, self._engine = optimizer, engine

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._optimizer.__class__

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        pairs = zip(self._optimizer.param_groups, self._engine.withheld_buffers(), strict=True)
        return [group | {"params": buffers} for group, buffers in pairs]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)


def _without_values(param: Tensor) -> Tensor:
    shape = deepspeed.full_shape(param)
    return torch.empty(shape, dtype=param.dtype, device="meta", requires_grad=True)
