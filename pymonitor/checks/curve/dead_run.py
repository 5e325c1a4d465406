"""The run has stopped learning: it is not finite, is frozen, or has collapsed."""

from dataclasses import dataclass

import numpy as np

from pymonitor.diagnosis import dead_layers, let_through
from pymonitor.diagnosis.curve import Curve, start_of_final
from pymonitor.diagnosis.dead_layers import DeadLayers
from pymonitor.diagnosis.evidence import Context, Evidence, Words, words
from pymonitor.diagnosis.finding import counted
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

# One step with no labels may only be where a stall with another cause seems to begin.
_UNLABELLED_STEPS = 3
_REWARD_ADVICE = "Check the reward on a few samples"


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
            if self.has_rewinds or not context.can_guard
            else f"{context.how_to_set('on_divergence', 'rewind')} replaces broken weights by "
            "itself.",
            let_through.told_by(self, context),
            kind="nonfinite",
            rows=self.rows,
        )


@dataclass(frozen=True)
class Frozen(DeadRun):
    loss: float
    has_no_gradient: bool
    layers: DeadLayers | None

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
            f"{what} from here to the end ({counted(self.rows, 'row')}), so nothing is learned.",
            (self.has_no_gradient and _known_cause(context)) or f"Look for {suspects}.",
            self.layers.describe() if self.layers else None,
            let_through.told_by(self, context),
            kind="frozen",
            rows=self.rows,
            loss=self.loss,
        )


@dataclass(frozen=True)
class NoAdvantage(DeadRun):
    """A policy learns from the differences between its rewards, and there are none."""

    lowest: float  # of the rewards that were logged since
    highest: float

    def describe(self, context: Context) -> Words:
        cause = "equal_rewards"
        if self.severity == "info":
            why = (
                "The reward has risen, and the samples of each prompt now earn the same. The "
                "policy has mastered these prompts, or has settled on one answer to each."
            )
        elif np.isnan(self.highest):
            cause = "nonfinite_reward"
            why = "The reward is not finite, and such samples are left out. Fix the reward."
        elif self.lowest == self.highest:
            why = (
                f"The reward stays at {self.highest:.4g}, and samples that earn the same have no "
                "advantage over one another. Check the reward on a few of them: it may expect a "
                "format that never comes, or an answer that the length limit cuts off."
            )
        else:
            cause = "unknown"
            why = (
                "Either the samples of each prompt all earn the same reward, as when they are "
                "alike, or all their tokens are masked, as those of truncated samples may be."
            )
        return words(
            "The loss and every gradient are exactly 0 from here to the end "
            f"({counted(self.rows, 'row')}), so nothing is learned. {why}",
            kind="frozen",
            rows=self.rows,
            loss=0.0,
            cause=cause,
        )


@dataclass(frozen=True)
class NoLabels(DeadRun):
    emptiness: str

    def describe(self, context: Context) -> Words:
        return words(
            f"Every gradient is exactly 0 from here to the end ({counted(self.rows, 'row')}), so "
            f"nothing is learned. Each sample of the first such steps {self.emptiness}. See "
            "whether truncation cuts off the labelled text, or the masking fails to find it.",
            kind="frozen",
            rows=self.rows,
            cause="no_labels",
        )


@dataclass(frozen=True)
class NotReached(DeadRun):
    def describe(self, context: Context) -> Words:
        return words(
            "None of the optimizer's parameters has had a gradient from here to the end "
            f"({counted(self.rows, 'row')}).",
            _known_cause(context)
            or "So the loss does not come from them. If the model was built again, copied or "
            "replaced after the optimizer was made, make the optimizer again. Otherwise check that "
            "backward() is called, with no zero_grad() between it and step().",
            kind="frozen",
            rows=self.rows,
            has_no_gradients=True,
        )


@dataclass(frozen=True)
class Collapsed(DeadRun):
    loss: float
    peak: float
    layers: DeadLayers | None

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


def _known_cause(context: Context) -> str:
    """Of a lack of gradients, if the loop has shown it."""
    kinds = {(finding.code, finding.evidence.get("kind")) for finding in context.observed}
    if ("not_in_optimizer", "old_model") in kinds:
        return "The optimizer was left on an old model, as the not_in_optimizer finding says."
    return "The no_gradient finding says why." if ("no_gradient", "frozen") in kinds else ""


def detect(run: RunView, earlier: list[DeadRun]) -> list[DeadRun]:
    """It holds only while the run stands still, so nothing earlier is carried on."""
    curve = run.without_fault_skips
    if not run.standstill:
        return []
    sign, step, rows, loss, peak = run.standstill
    if sign == "collapsed":
        return [Collapsed(step, "error", rows, loss, peak, dead_layers.since(curve, step))]
    if sign == "no_gradient" and dead_layers.has_none_since(curve, step):
        return [NotReached(step, "error", rows)]
    if sign == "no_gradient" and (emptiness := _lack_of_labels(curve, step)):
        return [NoLabels(step, "error", rows, emptiness)]
    if sign == "no_gradient" and loss == 0 and (stalled := _no_advantage(curve, step, rows)):
        return [stalled]
    if sign != "nonfinite":
        return [
            Frozen(step, "error", rows, loss, sign == "no_gradient", dead_layers.since(curve, step))
        ]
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


def _lack_of_labels(curve: Curve, step: int) -> str | None:
    said = [curve.details.get(step + n, {}).get("empty_input") for n in range(_UNLABELLED_STEPS)]
    return said[0] if all(said) else None


def _no_advantage(curve: Curve, step: int, rows: int) -> NoAdvantage | None:
    logged = curve.take(curve.has("reward"))
    # The first may be a mean that reaches back before this step.
    before, since = np.split(logged["reward"], [(logged["step"] <= step).sum() + 1])
    if not len(since):
        return None
    finite, before = since[np.isfinite(since)], before[np.isfinite(before)]
    lowest, highest = map(float, (finite.min(), finite.max()) if len(finite) else (np.nan,) * 2)
    has_trained = step > curve.step_at(0) and len(before) > 0
    has_risen = (
        has_trained
        and len(finite) > 0
        and np.median(finite) > before.mean()
        and highest > before.min()
    )
    return NoAdvantage(step, "info" if has_risen else "error", rows, lowest, highest)


def summarize(finding: Finding) -> Summary:
    evidence, step = finding.evidence, finding.step
    match evidence.get("kind"):
        case "stopped":
            advice = "Read the dead_run finding"
            if "parameter" in evidence:
                advice = f"Find out what broke {evidence['parameter']}"
            return Summary(f"pymonitor ended it for a fault at step {step}", advice)
        case "scores":
            return Summary(f"its scores are 0 from step {step} on", "Check the evaluation")
    match evidence.get("cause"):
        case "no_labels":
            advice = "Check the length limit, and how the labels are masked"
            return Summary(f"every label is masked from step {step} on", advice)
        case "equal_rewards":
            return Summary(
                f"every sample earns the same reward from step {step} on", _REWARD_ADVICE
            )
        case "nonfinite_reward":
            return Summary(f"the reward is not finite from step {step} on", _REWARD_ADVICE)
    if evidence.get("has_no_gradients"):
        advice = "Check that the optimizer holds the parameters of the model that runs"
        return CHECK.summary(finding)._replace(advice=advice)
    if layer := evidence.get("last_dead_layer"):
        advice = f"Find out why the gradient does not reach layer {layer}"
        return CHECK.summary(finding)._replace(advice=advice)
    return CHECK.summary(finding)
