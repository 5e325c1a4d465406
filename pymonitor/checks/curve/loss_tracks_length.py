"""The loss is a sum, so it follows the amount of data in the step."""

from dataclasses import dataclass

import numpy as np

from pymonitor.diagnosis.evidence import Context, Evidence, Words, words
from pymonitor.diagnosis.registry import Check
from pymonitor.diagnosis.view import RunView

CHECK = Check(
    code="loss_tracks_length",
    reads=("curve",),
    headline="its spikes follow the size of the batch",
    advice="Divide it by that size",
    role="symptom",
    precedence=280,
)


@dataclass(frozen=True)
class LossTracksLength(Evidence):
    measure: str
    correlation: float
    smallest: float
    largest: float

    def describe(self, context: Context) -> Words:
        return words(
            f"The spikes in the loss follow the batch's {self.measure}, from {self.smallest:g} to "
            f"{self.largest:g} (correlation {self.correlation:.2f}), and are harmless: per token "
            "the curve is smooth. The loss is a sum. Divide it by the number of tokens to see the "
            "real progress.",
            measure=self.measure,
            correlation=self.correlation,
            smallest=self.smallest,
            largest=self.largest,
        )


def detect(run: RunView, earlier: list[LossTracksLength]) -> list[LossTracksLength]:
    if not run.summed_over:
        return earlier
    (measure, sizes), losses = run.summed_over, run.losses_within_epochs
    correlation = np.corrcoef(np.diff(np.log(losses.values)), np.diff(np.log(sizes)))[0, 1]
    step = losses.curve.step_at(0)
    return [LossTracksLength(step, "info", measure, correlation, sizes.min(), sizes.max())]
