"""The loss is no better than at the start, or than that of a blind guess.

`checks/loop/not_learning.py` measures the guess, and the agreement of successive gradients.
"""

import math
from dataclasses import dataclass

import numpy as np

from pymonitor.diagnosis import dead_layers, guessing, learning_signs
from pymonitor.diagnosis.curve import Floats
from pymonitor.diagnosis.evidence import Context, Evidence, Words, words
from pymonitor.diagnosis.guessing import Comparison
from pymonitor.diagnosis.learning_signs import Cause, Signs
from pymonitor.diagnosis.losses import gaps_between
from pymonitor.diagnosis.registry import Check, Summary, declaration
from pymonitor.diagnosis.view import RunView
from pymonitor.records import Finding, Severity

CHECK = Check(
    code="not_learning",
    reads=("curve", "loop"),
    headline="it is not learning",
    advice="Check the learning rate, the labels and the model",
    role="cause",
    precedence=190,
    hindsight_steps=500,  # some sound runs sit at a guess for so long before they find their way
)

# A sound run can take this long to get going. Dead layers show sooner.
_FEWEST_STEPS, _FEWEST_ROWS_IF_DEAD, _FEWEST_ROWS = 100, 50, 10
# The loss is flat if it falls by less than this share over its last half, or within the noise.
_FLAT, _STANDARD_ERRORS = 1 / 50, 4
# It has not fallen if it keeps the first share of its first value, and is high with the second.
_NOT_FALLEN, _STILL_HIGH = 0.95, 1 / 2
# Rare batches carry most of the loss if its mean is this many times its median.
_RARE_BATCHES = 2
# With no guess to go by, a loss within this share of ln(classes) for a common count is a hint.
_COMMON_CLASSES, _NEAR = (2, 10, 100, 1000), 0.005

_SUMMARIES: dict[str, tuple[str, str]] = {
    "rate_too_low": ("the learning rate is too low", "Raise the learning rate"),
    "rate_too_high": ("the learning rate is too high", "Lower the learning rate"),
    "no_signal": (
        "the model finds no link between its inputs and the labels",
        "Check that the labels belong to the inputs, and that the model can express the link",
    ),
    "dead_units": ("its units are dead", "Check the initialisation and the activations"),
    "no_gradient": ("the gradient does not reach the model", "Find where the gradient is cut"),
}


@dataclass(frozen=True)
class NotLearning(Evidence):
    first: float
    last: float
    guess: Comparison | None
    classes: int | None
    signs: Signs

    def describe(self, context: Context) -> Words:
        known = (f for f in context.observed if f.severity != "info")
        mistake = next((f.code for f in known if declaration(f.code).role == "cause"), None)
        # While the loss still falls, the signs are those of a run that is getting under way.
        is_clear = self.severity != "info" or self.signs.cause == "rate_too_high"
        cause = self.signs.cause if is_clear else "unknown"
        if mistake and cause in ("no_signal", "rate_too_low", "unknown"):
            by_code: dict[str, Cause] = {
                "no_gradient": "no_gradient",
                "lr_schedule": "rate_too_low",
            }
            cause, why = (
                by_code.get(mistake, "unknown"),
                words(f"The {mistake} finding may say why."),
            )
        else:
            why = self._why(cause)
        return words(self._what(), why, cause=cause, first_loss=self.first, loss=self.last)

    def _what(self) -> Words:
        course = f"The loss went from {self.first:.4g} to {self.last:.4g}"
        if not (guess := self.guess):
            hint = f", which is the loss of a blind guess among {self.classes} classes"
            return words(f"{course} and is not falling{hint if self.classes else ''}.")
        level, much = guess.loss_beside(self.last), "no" if guess.gain <= 0 else "hardly"
        how = "It had done better, but is now" if guess.was_better else "That is"
        return words(
            f"{course}. {how} {much} better than a blind guess, which gives every sample the "
            f"same prediction and gets {level:.4g}.",
            guess_loss=level,
        )

    def _why(self, cause: Cause) -> Words:
        signs, layers = self.signs, self.signs.layers.describe() if self.signs.layers else None
        rate = "" if math.isnan(signs.rate) else f", {signs.rate:.3g},"
        match cause:
            case "rate_too_high":
                blow_up = ", and the loss blew up before it settled" if signs.has_blown_up else ""
                return words(
                    f"The learning rate{rate} is too high: one step moved a typical weight by "
                    f"{signs.largest_update:.2g} times its own norm{blow_up}. Try a tenth or a "
                    "hundredth of it, with a warm-up, and check that the inputs are normalised.",
                    layers,
                    update_ratio=signs.largest_update,
                )
            case "rate_too_low":
                agree = (
                    ", though successive gradients agree on a direction" if signs.does_agree else ""
                )
                return words(
                    f"The learning rate{rate} is too low: a typical weight has moved by at most "
                    f"about {signs.movement:.1g} of its norm in all{agree}. Try ten or a hundred "
                    "times as much.",
                    update_ratio=signs.largest_update,
                )
            case "dead_units":
                return words(
                    layers or "Nearly all of the gradient's elements are exactly 0.",
                    "The units there put out 0 for every sample, as a ReLU does whose input is "
                    "always negative. Check their biases and their initialisation, or use a leaky "
                    "activation.",
                )
            case "no_gradient" if signs.has_no_gradient:
                return words("No gradient reaches the model, as the dead_run finding says.")
            case "no_gradient":
                is_cut = not signs.layers or signs.layers.share == 0
                return words(
                    layers,
                    "Look for an operation with no slope, such as round, sign or a clamp, or for "
                    "an output that is multiplied by 0."
                    if is_cut
                    else "Look for saturated activations or too small an initialisation, or add "
                    "normalisation and residual connections.",
                )
            case "no_signal":
                return words(
                    "The updates are of a sound size, but successive gradients hardly agree (their "
                    f"mean cosine is {signs.agreement:.2f}), so this model finds nothing to "
                    "learn. Check that each label belongs to its input, as it does not after "
                    "the two are shuffled apart, and that the inputs are not blank. The model is a "
                    "suspect too: it may lack activations, or mix up the samples of a batch.",
                    agreement=signs.agreement,
                )
        if signs.is_warming_up:
            return words("The learning rate is still warming up, which may be all there is to it.")
        return words(
            "What was recorded does not show why. Try to fit one small batch: if that works, look "
            "at the labels and the learning rate, and if not, at the model and the loss."
        )


def detect(run: RunView, earlier: list[NotLearning]) -> list[NotLearning]:
    """It holds only while the run does not learn, so nothing earlier is carried on."""
    losses, curve, standstill = run.losses, run.without_fault_skips, run.standstill
    is_nonfinite = standstill is not None and standstill.sign == "nonfinite"
    if len(losses) < _FEWEST_ROWS or is_nonfinite or not losses.shows_progress:
        return []
    guess, tail = guessing.compare(curve), losses.values[len(losses) // 2 :]
    first, last = losses.first_level, float(np.median(tail[len(tail) // 2 :]))
    is_flat, is_long = _is_flat(tail), curve.step_at(-1) - curve.step_at(0) + 1 >= _FEWEST_STEPS
    is_blind = guess is not None and guess.is_blind and is_long
    is_stuck = is_flat and last > _STILL_HIGH * first > 0 and not (guess and guess.is_far_better)
    # Behind dead layers, the last bias can still bring the loss down for a long time.
    is_near_guess = guess is not None and not guess.is_better
    if not (is_near_guess or is_stuck):
        return []
    may_be_dead = len(losses) >= _FEWEST_ROWS_IF_DEAD and curve.details
    dead = dead_layers.lasting(curve, losses) if may_be_dead else None
    has_no_gradient = standstill is not None and standstill.sign == "no_gradient"
    signs = learning_signs.read(curve, losses, dead[1] if dead else None, has_no_gradient)
    if tail.mean() > _RARE_BATCHES * np.median(tail) and not (dead or signs.has_high_update):
        return []  # to fit those, a model must do worse on the typical batch, which is all we see
    has_not_fallen = last > _NOT_FALLEN * first and is_long and not losses.begins_midway
    # Each alone can be true of a sound run that is slow to start, or has converged.
    is_shown = (is_blind and (is_flat or signs.has_high_update)) or sum(
        (is_blind, has_not_fallen, signs.is_sure)
    ) > 1
    has_diverged = any(grade.severity != "info" for _, grade in run.rises_and_spikes.rises)
    is_told = has_diverged and guess is not None and guess.was_better  # with its step and its cause
    is_fault = dead is not None or (is_shown and not (signs.is_warming_up or is_told))
    classes = next((n for n in _COMMON_CLASSES if abs(last / math.log(n) - 1) < _NEAR), None)
    if not (is_fault or is_blind or (classes and is_long and not guess)):
        return []
    step = dead[0] if dead else guess.since if guess and is_blind else curve.step_at(0)
    severity: Severity = "warning" if is_fault else "info"
    return [NotLearning(step, severity, first, last, guess if is_blind else None, classes, signs)]


def _is_flat(tail: Floats) -> bool:
    earlier, later = map(np.median, np.array_split(tail, 2))
    noise = _STANDARD_ERRORS * np.median(gaps_between(tail)) / np.sqrt(len(tail))
    return bool(earlier - later < _FLAT * abs(later) + noise)


def summarize(finding: Finding) -> Summary:
    headline, advice = CHECK.summary(finding)
    why, advice = _SUMMARIES.get(str(finding.evidence.get("cause")), ("", advice))
    return Summary(f"{headline}, as {why}" if why else headline, advice)
