"""Many programs stop at a NaN before the optimizer sees it, so that no record shows it."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from pymonitor.backends.scalars import Scalar
from pymonitor.capture.passes import Fetched
from pymonitor.capture.tracker import MAX_BYTES
from pymonitor.checks.batch.inspector import Inspector
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.live import LiveDiagnosis
from pymonitor.formats.facts import traced
from pymonitor.policy import WayIn, how_to_turn_on
from pymonitor.records import EMPTY, Finding, Severity, StepRecord
from pymonitor.run.pending import GradientStats


class UnfinishedStep(NamedTuple):
    """What an optimizer had been given for a step that it never took."""

    number: int
    has_had_backward: bool
    loss: Scalar | None
    batches: list[Fetched]
    gradients: GradientStats | None
    names: tuple[str, ...]  # of the parameters
    diagnosis: LiveDiagnosis | None  # if it has taken a step before
    is_leader: bool

    def has_older_nonfinite(self) -> bool:
        earlier = self.diagnosis.findings(may_reread=False) if self.diagnosis else []
        return any(finding.code == "nonfinite" for finding in earlier)


def explain_unfinished(
    step: UnfinishedStep,
    unused: list[Fetched],
    trace: Finding | None,
    has_failed: bool,
    way_in: WayIn,
) -> Finding | None:
    """`unused` is what no backward pass has followed. It makes no call to another rank."""
    evidence: dict[str, Any] = {}
    if name := _nonfinite_input(step, [*step.batches, *unused]):
        evidence, what = {"origin": "input", "input": name}, f"The input {name}"
    elif step.loss is not None and not math.isfinite(step.loss):
        evidence, what = {"origin": "loss"}, "The loss"
    elif name := _nonfinite_gradient(step):
        evidence, what = {"origin": "gradient", "tensor": name}, f"The gradient of {name}"
    elif trace and step.loss is None:
        evidence, what = {"origin": "loss"}, "The last result"
    else:
        return None
    message = f"{what} was not finite, and the program ended before it took that step."
    if trace:
        evidence |= traced(trace.evidence)
        message += f" {trace.message}"
    elif "input" not in evidence:
        message += f" To get the line, run again with {how_to_turn_on('trace', way_in)}."
    severity: Severity = "error" if has_failed else "warning"
    return found("nonfinite", severity, step.number, message, **evidence, unfinished=True)


def _nonfinite_input(step: UnfinishedStep, fetched: list[Fetched]) -> str | None:
    """The run's own diagnosis knows which inputs may hold a NaN, and it names the samples."""
    batches = [
        replace(f.batch, copy=f.contents.copy(MAX_BYTES)) for f in fetched if f.batch.contents
    ]
    for batch in batches:
        batch.find_underlying()
    supposed = StepRecord(
        step=step.number,
        action="skip",
        reason="nonfinite_loss",
        loss=math.nan,
        grad_norm=math.nan,
        clip_coef=1.0,
        grad_norms=EMPTY,
        nonfinite=EMPTY,
        metrics=EMPTY,
        tokens=None,
        time=0.0,
        layer=None,
        ranks=(),
    )
    # First with no memory of the run, so that a sound batch leaves no mark on its findings.
    details = Inspector().look(supposed, True, False, batches)
    if "input" in details and step.diagnosis:
        details = step.diagnosis.inspect_unfinished(supposed, batches)
    return details.get("input")


def _nonfinite_gradient(step: UnfinishedStep) -> str | None:
    if not step.gradients:
        return None
    counts = zip(step.gradients.rows, step.gradients.stats.nonfinite.tolist(), strict=True)
    return next((step.names[row] for row, count in counts if count), None)
