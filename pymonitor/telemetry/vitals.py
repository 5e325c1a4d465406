"""Occasional looks at the process, for what makes a run slow or large."""

from collections.abc import Sequence

import psutil
import torch
from torch import Tensor, nn

from pymonitor import devices
from pymonitor.records import Facts, StepRecord
from pymonitor.torch_internals import count_hooks

INTERVAL = 32  # steps


def take_vitals(
    names: Sequence[str], params: Sequence[Tensor], modules: dict[str, nn.Module]
) -> Facts:
    """The part that only the training thread may look at."""
    counts = count_hooks(params, modules.values())
    facts: Facts = {"hooks": (most := max(counts, default=0))}
    if most:
        facts["hooked"] = [*names, *modules][counts.index(most)] or "the model"
    if torch.is_anomaly_enabled():
        facts["anomaly"] = True
    if params and (allocated := devices.allocated_bytes(params[0].device)) is not None:
        facts["device_memory"] = allocated
    return facts


def add_memory(records: Sequence[StepRecord]) -> None:
    """Completes the latest vitals. It reads a file, which the training thread must not."""
    for record in reversed(records):
        if record._facts and "hooks" in record._facts:
            try:
                memory = psutil.Process().memory_info()
            except (psutil.Error, OSError):  # such as no file descriptor to spare
                return
            # Mapped files, such as a data set, are not the program's to free.
            record._facts["memory"] = memory.rss - getattr(memory, "shared", 0)
            return
