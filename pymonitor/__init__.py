"""An optimizer wrapper that skips or clips bad PyTorch updates and names the cause.

Only the names in `__all__`, and `__version__`, are public.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

import wrapt

# Python started in a checkout finds these sources first, but the extension is where pip put it.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.2.0"

# Each is imported on first use, so that reading a log does not import torch.
_MODULES = {
    "Finding": "records",
    "GradStats": "ops",
    "LossStats": "ops",
    "MonitoredOptimizer": "optimizer",
    "Policy": "policy",
    "StepRecord": "records",
    "TrainingDiverged": "guard.halt",
    "diagnose": "report.diagnose",
    "grad_stats": "ops",
    "replay": "tracing.replay",
    "trace_nonfinite": "tracing.trace",
    "track": "capture.track",
    "watch": "run.block",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from pymonitor.capture.track import track as track
    from pymonitor.guard.halt import TrainingDiverged as TrainingDiverged
    from pymonitor.ops import GradStats as GradStats
    from pymonitor.ops import LossStats as LossStats
    from pymonitor.ops import grad_stats as grad_stats
    from pymonitor.optimizer import MonitoredOptimizer as MonitoredOptimizer
    from pymonitor.policy import Policy as Policy
    from pymonitor.records import Finding as Finding
    from pymonitor.records import StepRecord as StepRecord
    from pymonitor.report.diagnose import diagnose as diagnose
    from pymonitor.run.block import watch as watch
    from pymonitor.tracing.replay import replay as replay
    from pymonitor.tracing.trace import trace_nonfinite as trace_nonfinite


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"pymonitor.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# `import pymonitor` is all that a saved script needs, whichever of the two is imported first.
wrapt.register_post_import_hook(
    lambda _: importlib.import_module("pymonitor.backends.torch_library"), "torch"
)
