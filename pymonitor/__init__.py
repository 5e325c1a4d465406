"""An optimizer wrapper that skips or clips bad PyTorch updates and names the cause.

Only the names in `__all__` are public.
"""

import pkgutil

# Python started in a checkout finds these sources first, but the extension is where pip put it.
__path__ = pkgutil.extend_path(__path__, __name__)

from pymonitor.guard.halt import TrainingDiverged
from pymonitor.ops import GradStats, LossStats, grad_stats
from pymonitor.optimizer import MonitoredOptimizer
from pymonitor.policy import Policy
from pymonitor.records import StepRecord

__all__ = [
    "GradStats",
    "LossStats",
    "MonitoredOptimizer",
    "Policy",
    "StepRecord",
    "TrainingDiverged",
    "grad_stats",
]
