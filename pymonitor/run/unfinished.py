"""Many programs stop at a NaN before the optimizer sees it, so that no record shows it."""

import math
from dataclasses import replace
from typing import Any

from pymonitor import ops
from pymonitor.capture.tracker import MAX_BYTES
from pymonitor.checks.batch.inspector import Inspector
from pymonitor.checks.curve.nonfinite import TRACED
from pymonitor.diagnosis.finding import found
from pymonitor.records import EMPTY, Finding, Severity, StepRecord
from pymonitor.run.loaders import Fetched
from pymonitor.run.pending import PendingStep
from pymonitor.run.recording import ProgramsRecorder


def explain_unfinished(
    pending: PendingStep,
    fetched: list[Fetched],
    trace: Finding | None,
    recorder: ProgramsRecorder | None,
    has_failed: bool,
) -> Finding | None:
    """`fetched` is the step's batches. It makes no call to another rank, which may have gone."""
    step = recorder.next_step if recorder else 0
    loss = pending.total_loss()
    evidence: dict[str, Any] = {}
    if name := _nonfinite_input(step, fetched, recorder):
        evidence, what = {"origin": "input", "input": name}, f"The input {name}"
    elif loss is not None and not math.isfinite(loss):
        evidence, what = {"origin": "loss"}, "The loss"
    elif name := _nonfinite_gradient(pending, recorder):
        evidence, what = {"origin": "gradient", "tensor": name}, f"The gradient of {name}"
    elif trace and loss is None:
        evidence, what = {"origin": "loss"}, "The last result"
    else:
        return None
    message = f"{what} was not finite, and the program ended before it took that step."
    if trace:
        evidence |= {key: trace.evidence[key] for key in TRACED}
        message += f" {trace.message}"
    elif "input" not in evidence:
        message += " To get the line, run again with --trace."
    severity: Severity = "error" if has_failed else "warning"
    return found("nonfinite", severity, step, message, **evidence, unfinished=True)


def _nonfinite_input(
    step: int, fetched: list[Fetched], recorder: ProgramsRecorder | None
) -> str | None:
    """The run's own diagnosis knows which inputs may hold a NaN, and it names the samples."""
    batches = [
        replace(f.batch, copy=f.contents.copy(MAX_BYTES)) for f in fetched if f.batch.contents
    ]
    for batch in batches:
        batch.find_underlying()
    supposed = StepRecord(
        step=step,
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
        _facts=None,
    )
    # First with no memory of the run, so that a sound batch leaves no mark on its findings.
    details = Inspector().look(supposed, True, False, batches)
    if "input" in details and recorder:
        details = recorder.diagnosis.inspect_unfinished(supposed, batches)
    return details.get("input")


def _nonfinite_gradient(pending: PendingStep, recorder: ProgramsRecorder | None) -> str | None:
    if not pending.losses or pending.has_scaler:  # whose overflows are routine
        return None
    parameters = recorder.guard.model.parameters if recorder else pending.parameters
    for name, gradient in zip(parameters.names, parameters.gradients(), strict=True):
        if gradient is not None and ops.grad_stats([gradient]).nonfinite.any():
            return name
    return None
