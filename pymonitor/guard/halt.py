"""The end of a run that cannot go on, and its explanation."""

from collections.abc import Sequence

from pymonitor import _native
from pymonitor.records import REASONS, describe_nonfinite

_CAUSES = {
    "nonfinite_loss": "the loss was not finite",
    "running_stats": "a layer's running statistics went wrong",
    "overflow": "the scaled gradients overflowed",
    "nonfinite_grad": "the gradient norm overflowed",
    "grad_spike": "a spike in the gradient norm",
    "loss_spike": "a spike in the loss",
}


class TrainingDiverged(RuntimeError):
    """Raised by `MonitoredOptimizer.step` when the policy does not let the run go on.

    A program may catch it and go on, say from a checkpoint.

    Attributes:
        step: The first of the skipped steps, or where the divergence began.
        reason: Why that step was skipped, as in its `StepRecord`, or `"divergence"`.
    """

    __module__ = "pymonitor"
    step: int | None = None
    reason: str | None = None
    _weight: str | None = None  # the name of one that was found broken


def diverged(step: int, reason: str, message: str) -> TrainingDiverged:
    error = TrainingDiverged(message)
    error.step, error.reason = step, reason
    return error


def explain_halt(
    streak: _native.Streak,
    first_step: int,
    names: Sequence[str],
    layers: Sequence[str],
    nonfinite_weight: str | None,
    remedy: str | None,
) -> TrainingDiverged:
    """`first_step` is the number of the step that the guard counts as 0.

    `remedy` is the setting that would replace broken weights, unless it is in use.
    """
    began, reason = first_step + streak.first_step, REASONS[streak.reason]
    assert reason is not None
    causes = [_CAUSES[reason]]
    if streak.nonfinite_elements and streak.tensor < len(names):
        tensor = describe_nonfinite(
            names[streak.tensor], streak.nonfinite_elements, streak.nonfinite_tensors
        )
        causes = [tensor] if reason == "nonfinite_grad" else [*causes, tensor]
    if 0 <= streak.layer < len(layers):
        corrupt = f"corrupt running statistics in the layer {layers[streak.layer]}"
        causes = [corrupt, *causes[1:]] if reason == "running_stats" else [*causes, corrupt]

    if streak.length == 1:
        skipped = f"step {began} was skipped. Cause"
    else:
        skipped = f"{streak.length} steps in a row were skipped, from step {began}. First cause"
    if nonfinite_weight is None:
        weights = "The weights are finite, and no skipped step changed them."
    else:
        weights = (
            f"The weights themselves are not finite ({nonfinite_weight}), so no batch can "
            "succeed: go back to a checkpoint"
        )
        weights += f", or use {remedy}." if remedy else "."
    return diverged(began, reason, f"{skipped}: {', with '.join(causes)}. {weights}")
