"""What the integrations ask of a wrapper."""

from typing import Any

from torch import distributed, nn
from torch.optim import Optimizer

from pymonitor.distributed.collectives import world_size
from pymonitor.optimizer import MonitoredOptimizer


def adopt(optimizer: Optimizer, model: nn.Module, **arguments: Any) -> MonitoredOptimizer:
    """Wraps the optimizer unless the user has. A trainer's ranks all train one model."""
    if not isinstance(optimizer, MonitoredOptimizer):
        optimizer = MonitoredOptimizer(optimizer, model, **arguments)
    if optimizer._guard.process_group is None and world_size() > 1:
        optimizer._guard.process_group = distributed.group.WORLD
    return optimizer


def limit_coming_step(optimizer: MonitoredOptimizer, max_norm: float) -> None:
    """Takes the place of a trainer's own clipping, which would spread a NaN and hide a spike."""
    optimizer._guard.pending.max_norm = float(max_norm)
