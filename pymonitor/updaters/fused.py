"""Updaters for torch's fused optimizers. `HostUpdater` gets the steps that they cannot take."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam

from pymonitor.backends import devices
from pymonitor.model.parameters import Parameters
from pymonitor.model.table import TensorTable
from pymonitor.torch_internals import run_as_step
from pymonitor.updaters import kernels
from pymonitor.updaters.host import HostUpdater
from pymonitor.updaters.inner import InnerOptimizer, Update
from pymonitor.updaters.kernels import GroupTensors
from pymonitor.updaters.obstacles import settings_obstacle, tensor_obstacle

_is_fused = itemgetter("fused")
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


class _FusedUpdater(HostUpdater):
    def _gather(self, tensors: TensorTable) -> tuple[list[GroupTensors], str | None]:
        """The groups' tensors, and why a fused kernel would get this step wrong."""
        if obstacle := settings_obstacle(self._inner, self._parameters):
            return [], obstacle
        groups = kernels.gather(self._inner.members, self._parameters, tensors)
        return groups, tensor_obstacle(groups, self._parameters)

    def _step_fused(
        self,
        groups: list[GroupTensors],
        update: Update,
        found_inf: Tensor | None,
        grad_scale: Tensor | None,
    ) -> None:
        if update is None and kernels.can_launch(groups):
            for member in self._inner.members:
                run_as_step(member, kernels.launch, member, groups, found_inf, grad_scale)
        else:
            self._inner.step_fused(update, found_inf, grad_scale)


class CpuFusedUpdater(_FusedUpdater):
    """It fuses only what the user has, since other steps round differently."""

    def _update(self, tensors: TensorTable, divisor: float, update: Update) -> Any:
        optimizer, grad_scale = self._inner.optimizer, None
        if not all(map(_is_fused, optimizer.param_groups)):
            return super()._update(tensors, divisor, update)
        groups, obstacle = self._gather(tensors)
        if obstacle:
            return super()._update(tensors, divisor, update)
        if divisor != 1 and isinstance(optimizer, Adam) and divisor < _LARGEST_FLOAT32:
            # The kernel divides as it goes, which saves a pass.
            grad_scale = torch.tensor(divisor, dtype=torch.float32, device=devices.HOST)
        elif divisor != 1:
            self._scale_gradients(tensors, 1 / divisor)
        return self._step_fused(groups, update, None, grad_scale)


class DeviceUpdater(_FusedUpdater):
    """The verdict is never read: the kernels obey it on the device."""

    def __init__(self, inner: InnerOptimizer, parameters: Parameters) -> None:
        super().__init__(inner, parameters, settings_obstacle(inner, parameters))

    def apply(self, verdict: Any, tensors: TensorTable, update: Update) -> Any:
        groups, self.obstacle = self._gather(tensors)
        if self.obstacle:
            return super().apply(verdict, tensors, update)
        self._inner.has_fused_counters = True
        for part in groups:
            if not part.fit.is_complete:
                self._complete_state(part)
        verdict.clip(tensors)
        # There is a `grad_scale` only under a GradScaler, since with one the kernel stores every
        # gradient again.
        return self._step_fused(groups, update, verdict.found_inf, verdict.grad_scale)

    def capture_obstacle(self, tensors: TensorTable) -> str | None:
        groups, obstacle = self._gather(tensors)
        if obstacle:
            return obstacle
        for part in groups:
            if not part.group.get("capturable", True):
                return f"{part.optimizer.__class__.__name__} was not given capturable=True"
        if not all(part.fit.is_complete for part in groups):
            return (
                "the optimizer's state is not ready, and a graph would reset it on every replay: "
                "take one step before capturing"
            )
        return None

    @torch.no_grad()
    def _complete_state(self, part: GroupTensors) -> None:
        """Does what the optimizer, which creates the rest of the state, would get wrong."""
        optimizer = part.optimizer
        for param in part.params:
            state = optimizer.state[param]
            # A skipped first step would leave this uninitialised. With no dampening, starting
            # from zeros gives the same first update.
            if isinstance(optimizer, SGD) and state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(param)
            if "step" in state:
                state["step"] = state["step"].to(param.device, torch.float32, non_blocking=True)
