"""The run has stopped learning: it is not finite, is frozen, or its gradient dies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymonitor.diagnosis import let_through
from pymonitor.diagnosis.curve import Curve, Floats, start_of_final
from pymonitor.diagnosis.evidence import Context, Evidence, Words, words
from pymonitor.diagnosis.finding import counted
from pymonitor.diagnosis.first_layers import largest_by_layer
from pymonitor.diagnosis.losses import Losses, gaps_between
from pymonitor.diagnosis.registry import Check, Summary
from pymonitor.diagnosis.view import RunView
from pymonitor.records import Finding

CHECK = Check(
    code="dead_run",
    reads=("curve",),
    headline="learning stopped at step {step}",
    advice="Find out what happened at that step",
    role="failure",
    precedence=210,
    once_per=("last_step",),
)


# A layer's gradient has vanished if it is under this share of the largest layer's.
_VANISHED = 1e-4
# That must hold for this share of the layers, and on more than one measurement if there are any.
_DEAD_SHARE = 1 / 5
# The loss has stalled if over this many rows it is above this share of its first value, and falls
# by less than this share.
_STALLED_ROWS, _STILL_HIGH, _STALLED_FALL = 50, 1 / 2, 1 / 50
# A fall within this many standard errors is noise.
_STANDARD_ERRORS = 4
# A weight with a smaller norm at first was initialised to zero.
_ZERO_INIT = 1e-3
# Weight decay leaves a dead weight jittering below this norm, which is no growth.
_JITTER = 1e-2
# Enough measurements of the layers to date a stall, and the steps within which one is recent.
_MEASUREMENTS, _RECENT_ROWS = 100, 1000


class _DeadLayers(NamedTuple):
    """The layers that the gradient does not reach, which are the first ones."""

    dead: list[str]
    alive: str | None  # the next layer
    share: float  # the largest of their gradients, over the largest of all
    layers: int

    def is_milder_than(self, other: "_DeadLayers") -> bool:
        return (len(self.dead), -self.share) < (len(other.dead), -other.share)

    def describe(self) -> Words:
        last = self.dead[-1]
        where = f"{last} and all before it" if self.dead[1:] else last
        size = "exactly 0" if self.share == 0 else f"at most {self.share:.0e} of the largest"
        return words(
            f"Not even the last layer, {last}, gets a gradient, so it dies between there and the "
            "loss, unless that layer's input is all zeros."
            if self.alive is None
            else f"The gradient dies between layers {last} and {self.alive}: it is {size} in layer "
            f"{where} ({len(self.dead)} of {self.layers} layers).",
            last_dead_layer=last,
            first_live_layer=self.alive,
        )


@dataclass(frozen=True)
class DeadRun(Evidence):
    rows: int

    is_about_the_loss = is_open_ended = True


@dataclass(frozen=True)
class NeverFiniteAgain(DeadRun):
    is_guarded: bool
    inputs_are_clean: bool
    is_in_the_loss: bool
    logs_zero: bool
    has_rewinds: bool

    def describe(self, context: Context) -> Words:
        if self.is_guarded:
            what = f"Every step from here on was skipped ({self.rows:,} in all)"
            suspects = (
                "the model and the loss"
                if self.inputs_are_clean
                else "the data and the forward pass"
            )
            go = f"If the weights are finite, look at {suspects}. If not, go"
        else:
            subject, go = "loss" if self.is_in_the_loss else "gradient norm", "Go"
            what = f"The {subject} is not finite from here to the end ({counted(self.rows, 'row')})"
            what += ", and the loss of 0 is how some trainers log a NaN" if self.logs_zero else ""
        return words(
            f"{what}, so nothing is learned. {go} back to a checkpoint before this step.",
            ""
            if self.has_rewinds
            else 'Policy(on_divergence="rewind") replaces broken weights by itself.',
            let_through.told_by(self, context),
            kind="nonfinite",
            rows=self.rows,
        )


@dataclass(frozen=True)
class Frozen(DeadRun):
    loss: float
    has_no_gradient: bool
    layers: _DeadLayers | None

    def describe(self, context: Context) -> Words:
        what = (
            "Every gradient is exactly 0"
            if self.has_no_gradient
            else f"The loss is exactly {self.loss:.4g}"
        )
        suspects = (
            "a detached or fully masked loss, a NaN logged as 0, dead units, or no reward at all"
            if self.loss == 0
            else "dead or saturated units, or a loss that is detached from the weights"
        )
        return words(
            f"{what} from here to the end ({counted(self.rows, 'row')}), so nothing is learned. "
            f"Look for {suspects}.",
            self.layers.describe() if self.layers else None,
            let_through.told_by(self, context),
            kind="frozen",
            rows=self.rows,
            loss=self.loss,
        )


@dataclass(frozen=True)
class Collapsed(DeadRun):
    loss: float
    peak: float
    layers: _DeadLayers | None

    def describe(self, context: Context) -> Words:
        return words(
            f"The loss exploded to {self.peak:.4g}, then settled at {self.loss:.4g} and has not "
            "improved since. That is how a network looks whose units have died, and that makes one "
            "guess for every input. Restart from before this step, with normalised inputs and a "
            "lower rate.",
            self.layers.describe() if self.layers else None,
            let_through.told_by(self, context),
            kind="collapsed",
            peak=self.peak,
            loss=self.loss,
        )


@dataclass(frozen=True)
class Stalled(DeadRun):
    loss: float
    layers: _DeadLayers

    def describe(self, context: Context) -> Words:
        return words(
            "The loss is not falling, and part of the model has had next to no gradient whenever "
            f"it was measured in the last {counted(self.rows, 'step')}.",
            self.layers.describe(),
            "Look there for units that are all dead, or for an output that is multiplied by 0."
            if self.layers.share == 0
            else "Look for saturated activations or too small an initialisation, or add "
            "normalisation and residual connections.",
            let_through.told_by(self, context),
            kind="stalled",
            rows=self.rows,
            loss=self.loss,
        )


def detect(run: RunView, earlier: list[DeadRun]) -> list[DeadRun]:
    """It holds only while the run stands still, so nothing earlier is carried on."""
    curve = run.without_fault_skips
    if not run.standstill:
        return _stalled(curve, run.losses)
    sign, step, rows, loss, peak = run.standstill
    if sign == "collapsed":
        return [Collapsed(step, "error", rows, loss, peak, _dead_since(curve, step))]
    if sign != "nonfinite":
        return [Frozen(step, "error", rows, loss, sign == "no_gradient", _dead_since(curve, step))]
    return [
        NeverFiniteAgain(
            step,
            "error",
            rows,
            curve.is_guarded,
            inputs_are_clean=bool(curve.details.get(step, {}).get("inputs_are_clean")),
            is_in_the_loss=curve.is_nonfinite("loss")[-1],
            logs_zero=start_of_final(np.equal(curve["loss"], 0)) < len(curve) - 1,
            has_rewinds=bool(run.rewinds),
        )
    ]


def _dead_since(curve: Curve, step: int) -> _DeadLayers | None:
    steps, names, norms = curve.take(slice(-_RECENT_ROWS, None)).by_layer("param_norms")
    if curve["grad_norm"][-1] == 0:
        return _dead_layers(names, np.zeros(len(names)))
    return _dead_layers(names, norms[:, -1]) if steps and steps[-1] > step else None


def _stalled(curve: Curve, losses: Losses) -> list[DeadRun]:
    """A flat loss alone is no fault, since a policy's or a GAN's is flat too."""
    if not (curve.details and _is_flat_and_high(losses)):
        return []
    steps, names, norms = curve.by_layer("param_norms", at_most=_MEASUREMENTS)
    latest: list[_DeadLayers] = []  # from the last measurement back
    for column in reversed(range(len(steps))):
        layers = _dead_layers(names, norms[:, column])
        if layers is None or layers.alive is None or len(layers.dead) < _DEAD_SHARE * layers.layers:
            break
        latest.append(layers)
    if not latest or len(latest) < min(len(steps), 2):
        return []
    is_opening = len(latest) == 1 or latest[0].is_milder_than(latest[1])
    if is_opening and _has_zero_init(curve):
        return []
    if len(latest) == len(steps) and losses.begins_midway:
        return []  # those layers may have been frozen, long after the loss fell
    layers, step = latest[0], steps[-len(latest)]
    if layers.share == 0 and _has_grown(curve, layers.dead, step):
        return []
    rows = losses.curve.rows_from(int(losses.curve["step"].searchsorted(step)))
    return [
        Stalled(step, "warning", rows, float(np.median(losses.values[-_STALLED_ROWS:])), layers)
    ]


def _is_flat_and_high(losses: Losses) -> bool:
    if len(losses) < _STALLED_ROWS:
        return False
    tail = losses.values[-max(len(losses) // 3, _STALLED_ROWS * 4 // 5) :]
    earlier, later = map(np.median, np.array_split(tail, 2))
    noise = _STANDARD_ERRORS * np.median(gaps_between(tail)) / np.sqrt(len(tail))
    is_high = later > _STILL_HIGH * losses.first_level > 0
    return bool(is_high and earlier - later < _STALLED_FALL * later + noise)


def _has_zero_init(curve: Curve) -> bool:
    """Behind a matrix or a gate that starts at zero, the first gradients are zero by design."""
    _, names, norms = curve.by_layer("weight_norms", at_most=1)
    starts = zip(names, norms.ravel(), strict=True)
    return not names or any(
        norm < _ZERO_INIT and not name.endswith("bias") for name, norm in starts
    )


def _has_grown(curve: Curve, layers: list[str], since: int) -> bool:
    """Then they get a gradient on other steps, as experts or tasks that take turns do."""
    steps, names, norms = curve.by_layer("weight_norms", at_most=_MEASUREMENTS)
    norms = norms[:, np.array(steps) > since]  # momentum can outlast the gradient by one of them
    growth = np.where(norms[:, 1:] > _JITTER, np.diff(norms), 0)
    grown = largest_by_layer(names, np.fmax.reduce(growth, axis=1, initial=0))
    return any(grown.get(layer, 0) > 0 for layer in layers)


def _dead_layers(names: list[str], norms: Floats) -> _DeadLayers | None:
    layers = largest_by_layer(names, norms)
    order, sizes = list(layers), np.array(list(layers.values()))
    if not order or not np.isfinite(largest := sizes.max()):
        return None
    if largest == 0:
        return _DeadLayers(order, None, 0, len(order))
    count = int((sizes > (0 if sizes[0] == 0 else _VANISHED * largest)).argmax())
    if count == 0:
        return None
    return _DeadLayers(
        order[:count], order[count], float(sizes[:count].max() / largest), len(order)
    )


def summarize(finding: Finding) -> Summary:
    evidence, step = finding.evidence, finding.step
    match evidence.get("kind"):
        case "crashed":
            return Summary(f"the log ends in a crash at step {step}", "Fix that error")
        case "stopped":
            advice = "Read the dead_run finding"
            if "parameter" in evidence:
                advice = f"Find out what broke {evidence['parameter']}"
            return Summary(f"pymonitor ended it for a fault at step {step}", advice)
        case "scores":
            return Summary(f"its scores are 0 from step {step} on", "Check the evaluation")
    if layer := evidence.get("last_dead_layer"):
        advice = f"Find out why the gradient does not reach layer {layer}"
        return CHECK.summary(finding)._replace(advice=advice)
    return CHECK.summary(finding)
