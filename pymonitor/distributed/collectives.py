"""The one thing that ranks do together: add up a tensor."""

import os
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.optim import Optimizer

from pymonitor import torch_internals
from pymonitor.backends import devices

# Whoever drops the last C++ reference to a tensor needs the GIL. If that is gloo's thread, it
# deadlocks with a program that frees its DDP model, since torch holds the GIL as it joins that
# thread. So the latest few are kept, and not by the optimizer, which goes when the model does.
_given_to_gloo: deque[object] = deque(maxlen=4)


class Collective:
    group: Any  # a process group, or Horovod's process set
    rank: int
    members: Sequence[int]  # the job's own number for each rank

    def add_up(self, tensor: Tensor) -> None:
        raise NotImplementedError

    def obstacle(self, device: torch.device) -> str | None:
        """Why adding up a tensor on this device makes the host wait."""
        return None


class TorchCollective(Collective):
    def __init__(self, group: "dist.ProcessGroup", device: torch.device) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.members = dist.get_process_group_ranks(group)
        pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
        self._backends = {device: backend for device, backend in pairs}  # noqa: C416
        # The model's own card, which need not be the current one.
        self._carrier = device if device.type in self._backends else next(iter(self._backends))

    def add_up(self, tensor: Tensor) -> None:
        kind = tensor.device.type
        carried = tensor if kind in self._backends else tensor.to(self._carrier)
        if self._backends.get(carried.device.type) == "gloo":
            _given_to_gloo.append(torch_internals.hold_from_cpp(carried))
        dist.all_reduce(carried, group=self.group)
        if carried is not tensor:
            tensor.copy_(carried)

    def obstacle(self, device: torch.device) -> str | None:
        if device.type == "cpu" or self._backends.get(device.type, "gloo") != "gloo":
            return None
        return "the process group goes through the host. Use the nccl backend"


class HorovodCollective(Collective):
    def __init__(self, optimizer: Any) -> None:
        self._horovod = sys.modules["horovod.torch"]
        self.group = optimizer.process_set
        self.rank = self.group.rank()
        self.members = list(self.group.ranks or range(self.group.size()))

    def add_up(self, tensor: Tensor) -> None:
        # On the host, which every build of Horovod can do.
        on_host = tensor.to(devices.HOST)
        tensor.copy_(self._horovod.allreduce(on_host, op=self._horovod.Sum, process_set=self.group))

    def obstacle(self, device: torch.device) -> str | None:
        return "Horovod waits for its collectives on the host"


def is_horovod(optimizer: Optimizer | None) -> bool:
    return "horovod.torch" in sys.modules and hasattr(optimizer, "skip_synchronize")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def job_rank(optimizer: Optimizer | None) -> int:
    """This process's number in the job, which the launcher knows before any group exists."""
    if is_horovod(optimizer):
        return int(sys.modules["horovod.torch"].rank())
    if world_size() > 1:
        return dist.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() and "WORLD_SIZE" in os.environ else 0
