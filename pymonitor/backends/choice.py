"""Chooses a backend. Those for accelerators are imported only by a program that has one."""

import torch

from pymonitor.backends import devices
from pymonitor.backends.base import Backend
from pymonitor.backends.cpu import CpuBackend


def choose_backend(current: Backend, device: torch.device | None) -> Backend:
    """For gradients on this device, or on several if it is `None`. It takes over the state."""
    if device == current.gradient_device:
        return current
    if device is not None and devices.is_host(device):
        return CpuBackend(current.read_state(), device)

    from pymonitor.backends.cuda import CudaBackend
    from pymonitor.backends.self_check import kernel_obstacle
    from pymonitor.backends.torch_ops import TorchOpsBackend

    if device is None:
        several = "the model is on several devices. Give each device its own optimizer"
        return TorchOpsBackend(current.read_state(), device, several)
    if obstacle := kernel_obstacle(device):
        return TorchOpsBackend(current.read_state(), device, obstacle)
    with devices.make_current(device):
        if devices.is_capturing():
            raise RuntimeError("the parameters moved: take one step before capturing")
        return CudaBackend(current.read_state(), device)
