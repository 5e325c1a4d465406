"""Occasional looks at the process, for what makes a run slow or large."""

import dataclasses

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
    counts = count_hooks(parameters.tensors, [module for _, module in model.modules])
    if most := max(counts, default=0):
        names = [*parameters.names, *(name or "the model" for name, _ in model.modules)]
        hooked = names[counts.index(most)]
    anomaly = torch.is_anomaly_enabled() or None
    return Vitals(most, hooked, anomaly, devices.allocated_bytes(parameters.device))


def add_memory(records: list[StepRecord]) -> None:
    """Completes the latest vitals. It reads a file, which the training thread must not."""
    for index in reversed(range(len(records))):
        if (facts := records[index]._facts) and facts.vitals:
            try:
                memory = psutil.Process().memory_info()
            except (psutil.Error, OSError):  # such as no file descriptor to spare
                return
            # Mapped files, such as a data set, are not the program's to free.
            vitals = facts.vitals._replace(memory=memory.rss - getattr(memory, "shared", 0))
            records[index] = dataclasses.replace(
                records[index], _facts=facts._replace(vitals=vitals)
            )
            return
