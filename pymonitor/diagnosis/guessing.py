"""How the model's loss compares with that of a blind guess, on the steps that measured both."""

from typing import NamedTuple

import numpy as np

from pymonitor.diagnosis.curve import Curve, Floats

FEWEST_LOOKS = 4
# The loss function that was seen stands for the step's loss only if their ratio stays within this
# factor. It does not if it is weighted by a policy's advantages, or is a small term among others.
_STEADY_FACTOR = 1.5
# As shares of the guess's loss that the model saves. Under the first, it has learned nothing that
# it could not have got from seeing the same samples again.
_BLIND, _BETTER, _FAR_BETTER = 0.05, 0.1, 0.2
# A gain counts as none only if it is this many standard errors short of a large one.
_STANDARD_ERRORS = 2
# Clicks and prices can hardly be foreseen, so a gain this small is real if it is this many standard
# errors. But a model that has seen its samples so many times may only remember them.
_WEAK, _SURE_ERRORS, _EPOCHS_TO_MEMORISE = 0.015, 3, 3
# The guess's loss moves by less than this factor from one batch to the next.
_GROWN = 2


class Comparison(NamedTuple):
    gain: float  # the share of the guess's loss that the model saves
    loss: float  # the guess's, in the units of a step's loss
    is_blind: bool
    was_better: bool
    since: int  # the step after the last at which it was far better

    def loss_beside(self, models: float) -> float:
        """A few batches show the gain better than the level, unless the model's loss is wild."""
        return models / (1 - self.gain) if abs(self.gain) < _BETTER else self.loss

    @property
    def is_better(self) -> bool:
        return self.gain > _BETTER

    @property
    def is_far_better(self) -> bool:
        return self.gain > _FAR_BETTER


def compare(curve: Curve) -> Comparison | None:
    """Over the last third of the run, or the last few looks if those reach further back."""
    looks = curve.take(np.greater(curve["guess_loss"], 0))
    if len(looks) < FEWEST_LOOKS:
        return None
    steps, guesses, own = looks["step"], looks["guess_loss"], looks["model_loss"]
    count = max(int((steps >= (steps[0] + 2 * steps[-1]) / 3).sum()), FEWEST_LOOKS)
    is_stale = curve.step_at(-1) - steps[-1] > steps[-1] - steps[-count]
    low, high = np.quantile(looks["loss_factor"], (0.25, 0.75))
    if is_stale or not 0 < high <= _STEADY_FACTOR * low:
        return None
    gains = 1 - own / guesses
    gain = float(np.median(gains[-count:]))  # since one wild batch makes a wild guess too
    error = float(gains[-count:].clip(0, 1).std() / np.sqrt(count))
    is_weak_signal = gain > max(_WEAK, _SURE_ERRORS * error) and not _may_have_memorised(curve)
    is_blind = (
        gain < _BLIND and gain + _STANDARD_ERRORS * error < _FAR_BETTER and not is_weak_signal
    )
    better = np.flatnonzero(_running_mean(gains.clip(-1, 1)) > _FAR_BETTER)
    since = (
        looks.step_at(min(better[-1] + FEWEST_LOOKS, len(looks) - 1))
        if better.size
        else curve.step_at(0)
    )
    loss = float(np.median((guesses * looks["loss_factor"])[-count:]))
    return Comparison(gain, loss, is_blind, bool(better.size), since)


def has_task_grown(curve: Curve, step: int) -> bool:
    """Whether a blind guess has done far worse since this step too, and the model still beats it.

    Then the targets have changed, and not the weights, which would have lost their lead.
    """
    looks = curve.take(np.greater(curve["guess_loss"], 0))
    before, after = (looks.take(rows) for rows in (looks["step"] < step, looks["step"] > step))
    if min(len(before), len(after)) < FEWEST_LOOKS:
        return False
    earlier, later, own = (
        np.median(part[name][-FEWEST_LOOKS:])
        for part, name in ((before, "guess_loss"), (after, "guess_loss"), (after, "model_loss"))
    )
    return bool(later > _GROWN * earlier and own < later / _GROWN)


def _may_have_memorised(curve: Curve) -> bool:
    """It has not if it does about as well on held-out data."""
    if not curve["epoch"][-1] - curve["epoch"][0] >= _EPOCHS_TO_MEMORISE - 1:
        return False
    rows = np.flatnonzero(curve.has_detail("evaluations"))
    held_out = [each.loss for row in rows[-1:] for each in curve.details_at(row)["evaluations"]]
    training = np.nanmean(curve["loss"][-len(curve) // 4 :])
    return not (held_out and max(held_out) < (1 + _WEAK) * training)


def begins_blind(curve: Curve, looks: int) -> bool:
    """Whether it has so many looks, and the model was about as good as a guess at each.

    A single look is one noisy batch, so it gets more room.
    """
    first = curve.take(np.greater(curve["guess_loss"], 0)).take(slice(looks))
    gains = 1 - first["model_loss"] / first["guess_loss"]
    return len(first) == looks and bool(gains.max() < (_BLIND if looks > 1 else _BETTER))


def _running_mean(values: Floats) -> Floats:
    return np.convolve(values, np.full(FEWEST_LOOKS, 1 / FEWEST_LOOKS), "valid")
