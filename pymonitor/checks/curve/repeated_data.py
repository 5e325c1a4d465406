"""The loader's workers, its epochs or the ranks repeat the same samples.

This file has the ranks, since the steps show them. The batches show the rest.

Ranks that get the same samples and augment them differently are missed.
"""

from dataclasses import dataclass

import numpy as np

from pymonitor.diagnosis.evidence import Context, Evidence, Words, words
from pymonitor.diagnosis.registry import Check
from pymonitor.diagnosis.view import RunView

CHECK = Check(
    code="repeated_data",
    reads=("curve", "batch"),
    headline="the loader repeats itself",
    advice="Check how the data is split and shuffled",
    role="cause",
    precedence=100,
    once_per=("origin",),
)


# Ranks can meet on one small batch by chance, but not on so many in a row.
_STEPS = 6
# An input that never changes, such as a graph or a grid, is no sample. Nor are two that take turns.
_MIN_DIFFERENT = 3


@dataclass(frozen=True)
class SameInputOnEveryRank(Evidence):
    def describe(self, context: Context) -> Words:
        return words(
            f"Every rank gave its model the same input on {_STEPS} steps in a row, so the ranks "
            "repeat each other's work, and the batch is no larger than one rank's. Give the "
            "DataLoader a DistributedSampler, or split an IterableDataset by rank. If the inputs "
            "are drawn at random, add the rank to the seed. If the model splits each sequence over "
            "the ranks itself, mute this.",
            origin="ranks",
            steps=_STEPS,
        )


def detect(run: RunView, earlier: list[SameInputOnEveryRank]) -> list[SameInputOnEveryRank]:
    curve = run.recent
    rows = [] if earlier else np.flatnonzero(curve.has("shared_input")).tolist()
    for first, last in zip(rows, rows[_STEPS - 1 :], strict=False):
        inputs = curve["shared_input"][first : last + 1]
        if len(inputs) == _STEPS and len(set(inputs)) >= _MIN_DIFFERENT:
            return [SameInputOnEveryRank(curve.step_at(first), "warning")]
    return earlier
