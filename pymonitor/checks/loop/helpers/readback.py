"""Reads a few answers from a device without waiting for it."""

from collections.abc import Generator

import torch
from torch import Tensor

from pymonitor.backends import devices


def can_read(tensor: Tensor) -> bool:
    is_known = devices.is_host(tensor.device) or devices.is_cuda(tensor.device)
    return is_known and tensor.layout == torch.strided and type(tensor.data) is Tensor


def read(flags: Tensor) -> Generator[int, None, list[bool]]:
    """Sleeps a step at a time until the device has got as far."""
    if not devices.is_host(flags_device := flags.device):
        with devices.make_current(flags_device):
            flags = devices.pinned_zeros(len(flags)).copy_(flags.long(), non_blocking=True)
            arrival = devices.record_event(flags_device)
        while not arrival.query():
            yield 1
    return list(map(bool, flags.tolist()))
