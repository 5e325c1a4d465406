"""Every rank gives its model the same samples."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="repeated_data",
    reads=("curve", "batch"),
    headline="the loader repeats itself",
    advice="Check how the data is split and shuffled",
    role="cause",
    precedence=100,
    once_per=("origin",),
)

_STEPS = 6


def detect(curve: Curve) -> Iterator[Finding]:
    rows = np.flatnonzero(curve.has("shared_input"))
    for first, last in zip(rows, rows[_STEPS - 1 :], strict=False):
        # An input that never changes, such as a graph or a grid, is no sample.
        if last - first < _STEPS and len(set(curve["shared_input"][first : last + 1])) > 2:
            yield found(
                "repeated_data",
                "warning",
                curve.step_at(first),
                f"Every rank gave its model the same input on {_STEPS} steps in a row, so the "
                "ranks repeat each other's work, and the batch is no larger than one rank's. Give "
                "the DataLoader a DistributedSampler, or split an IterableDataset by rank. If the "
                "inputs are drawn at random, add the rank to the seed. If the model splits each "
                "sequence over the ranks itself, mute this.",
                origin="ranks",
                steps=_STEPS,
            )
            return
