"""What every updater does, and which one serves."""

from typing import Any, Protocol

from pymonitor.backends import devices
from pymonitor.backends.base import Backend
from pymonitor.model.parameters import Parameters
from pymonitor.model.table import TensorTable
from pymonitor.updaters.fused import CpuFusedUpdater, DeviceUpdater
from pymonitor.updaters.host import HostUpdater
from pymonitor.updaters.inner import InnerOptimizer, Update
from pymonitor.updaters.obstacles import fixed_obstacle


class Updater(Protocol):
    obstacle: str | None  # why the latest step waited for the device, if it did

    def apply(self, verdict: Any, tensors: TensorTable, update: Update) -> Any:
        """Carries out the backend's verdict, and returns what the optimizer's `step` did."""

    def capture_obstacle(self, tensors: TensorTable) -> str | None:
        """Why a CUDA graph would get this step wrong."""


def choose_updater(
    inner: InnerOptimizer, parameters: Parameters, backend: Backend, ranks_obstacle: str | None
) -> Updater:
    obstacle = fixed_obstacle(inner.optimizer, parameters, backend.device)
    if not backend.decides_on_device:
        can_fuse = not obstacle and backend.gradient_device == devices.HOST
        return (CpuFusedUpdater if can_fuse else HostUpdater)(inner, parameters)
    if obstacle := ranks_obstacle or obstacle:
        return HostUpdater(inner, parameters, obstacle)
    return DeviceUpdater(inner, parameters)
