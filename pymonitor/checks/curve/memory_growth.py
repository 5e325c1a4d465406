"""Memory grows steadily with the steps."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="memory_growth",
    reads=("curve",),
    headline="memory keeps growing",
    advice="Look for tensors that are kept from step to step",
    role="symptom",
    precedence=310,
)

_MEGABYTE = 2**20


def detect(curve: Curve) -> Iterator[Finding]:
    for column, name in (("device_memory", "Device memory"), ("memory", "The process's memory")):
        # The first step allocates the optimizer's state.
        rows = np.flatnonzero(curve.has(column) & (curve["step"] > curve["step"][0]))
        if len(rows) < 4:
            continue
        stages = np.array([part.min() for part in np.array_split(curve[column][rows], 4)])
        growth = stages[-1] - stages[0]
        # Caches and allocators grow at first and then stop.
        is_steady = (np.diff(stages) > growth / 8).all()
        total = curve[column][rows[-1]] - stages[0]
        if not (is_steady and total > max(48 * _MEGABYTE, stages[0] / 50)):
            continue
        steps = max(curve.step_at(rows[-1]) - curve.step_at(rows[0]), 1)
        yield found(
            "memory_growth",
            "warning",
            curve.step_at(rows[0]),
            f"{name} has grown by {total / _MEGABYTE:,.0f} MB in {steps:,} steps, and steadily. "
            "Most often a tensor is kept with its graph, such as a metric computed outside "
            "torch.no_grad(): keep its detach() or item() instead.",
            where="device" if column == "device_memory" else "host",
            bytes=int(total),
            bytes_per_step=total / steps,
        )
        return
