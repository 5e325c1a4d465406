"""An optimizer wrapper that skips or clips bad PyTorch updates and names the cause.

Only the names in `__all__` are public.
"""

import pkgutil

# Python started in a checkout finds these sources first, but the extension is where pip put it.
__path__ = pkgutil.extend_path(__path__, __name__)

from pymonitor.diagnosis.finding import Finding
from pymonitor.diagnosis.offline import diagnose
from pymonitor.diagnosis.replay import replay
from pymonitor.guard.halt import TrainingDiverged
from pymonitor.ops import GradStats, LossStats, grad_stats
from pymonitor.optimizer import MonitoredOptimizer
from pymonitor.policy import Policy
from pymonitor.records import StepRecord
from pymonitor.tracking import track

__all__ = [
    "Finding",
    "GradStats",
    "LossStats",
    "MonitoredOptimizer",
    "Policy",
    "StepRecord",
    "TrainingDiverged",
    "diagnose",
    "grad_stats",
    "replay",
    "track",
]
