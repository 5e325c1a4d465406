"""Occasional looks at the process, for what makes a run slow or large."""

import psutil
import torch

from pymonitor.backends import devices
from pymonitor.model.table import MeasuredModel
from pymonitor.records import StepRecord, Vitals
from pymonitor.torch_internals import count_hooks

INTERVAL = 32  # steps


def take_vitals(model: MeasuredModel) -> Vitals:
    """The part that only the training thread may look at."""
    parameters, hooked = model.parameters, None
    modules = model.named_modules()
    counts = count_hooks(parameters.tensors, [module for _, module in modules])
    if most := max(counts, default=0):
        names = [*parameters.names, *(name or "the model" for name, _ in modules)]
        hooked = names[counts.index(most)]
    anomaly = torch.is_anomaly_enabled() or None
    return Vitals(most, hooked, anomaly, devices.allocated_bytes(parameters.device))


def add_memory(records: list[StepRecord]) -> None:
    """Completes the latest vitals. It reads a file, which the training thread must not."""
    for record in reversed(records):
        if (facts := record._facts) and facts.vitals:
            try:
                memory = psutil.Process().memory_info()
            except (psutil.Error, OSError):  # such as no file descriptor to spare
                return
            # Mapped files, such as a data set, are not the program's to free.
            facts.vitals = facts.vitals._replace(memory=memory.rss - getattr(memory, "shared", 0))
            return
