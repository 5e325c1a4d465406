"""Occasional looks at the process, for what makes a run slow or large."""

import contextlib

import psutil
import torch

from pymonitor.backends import devices
from pymonitor.compat.hook_tables import count_hooks
from pymonitor.model.table import MeasuredModel
from pymonitor.records import StepRecord
from pymonitor.step_facts import Vitals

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
            with contextlib.suppress(psutil.Error, OSError):  # such as no file descriptor to spare
                facts.vitals = facts.vitals._replace(memory=resident_bytes())
            return


def resident_bytes() -> int:
    """Mapped files, such as a data set, are not the program's to free."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
