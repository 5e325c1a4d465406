"""Updates are too small for the weights' precision, and round to nothing."""

from dataclasses import dataclass

import numpy as np

from pymonitor.diagnosis.curve import Curve, Floats
from pymonitor.diagnosis.evidence import Context, Evidence, Words, words
from pymonitor.diagnosis.registry import Check, Summary
from pymonitor.diagnosis.view import RunView
from pymonitor.records import Finding, Severity

CHECK = Check(
    code="lost_updates",
    reads=("curve",),
    headline="updates are too small to change the weights",
    advice="Keep the weights in float32",
    role="cause",
    precedence=90,
)


# Shares of the gradient that fall on weights which did not move.
_LOST, _SOUND = 0.75, 0.5
# Checks that are closer than this many steps cannot show a schedule, so it takes one more of them.
_APART_STEPS = 10
# A log whose first check comes later than this is of a resumed run, which may have converged.
_FIRST_CHECKS_STEPS = 100
# If updates were sound at under this many times the rate, the gradient has shrunk and not the rate.
_SIMILAR_RATE = 3

_HALF_PRECISION = ("bfloat16", "float16")
_SMALLEST_STEP = {"bfloat16": "1/256", "float16": "1/2000", "float32": "6e-8"}


@dataclass(frozen=True)
class LostUpdates(Evidence):
    parameter: str | None
    dtype: str
    share: float
    rate: float

    def describe(self, context: Context) -> Words:
        smallest = _SMALLEST_STEP.get(self.dtype, "the last digit")
        return words(
            f"At a learning rate of {self.rate:.3g}, {self.share:.0%} of the gradient falls on "
            f"{self.dtype} weights that the update leaves exactly as they were, most of all in "
            f"{self.parameter}. In {self.dtype}, a change below about {smallest} of a weight "
            "rounds to nothing.",
            "Keep the weights in float32 and use autocast for the speed, or use an optimizer with "
            "master weights, Kahan summation or stochastic rounding."
            if self.dtype in _HALF_PRECISION
            else "Raise the learning rate, and check the scale of the loss and of these weights.",
            parameter=self.parameter,
            dtype=self.dtype,
            share=self.share,
            lr=self.rate,
        )


def detect(run: RunView, earlier: list[LostUpdates]) -> list[LostUpdates]:
    if earlier:
        return earlier
    checks = run.curve.take(run.curve.has("lost_share"))
    shares, rates, steps = checks["lost_share"], checks["lost_at_lr"], checks["step"]
    is_lost = shares >= _LOST
    for last in np.flatnonzero(is_lost & (steps >= run.settled_before)).tolist():
        # One check may meet an odd batch.
        first = last - (1 if steps[last] - steps[last - 1] >= _APART_STEPS else 2)
        if first < 0 or not is_lost[first:last].all() or _is_passing(checks, first, last):
            continue
        details = checks.details_at(last)
        if (dtype := details.get("lost_dtype")) and not _is_slowing_down(checks, first, dtype):
            # A schedule that has come down in steps, or to its floor, meant to slow the run.
            was_cut = ((shares[:first] < _SOUND) & (rates[:first] > rates[last])).any()
            severity: Severity = "info" if was_cut else "warning"
            step, name = checks.step_at(first), details.get("lost_most")
            return [LostUpdates(step, severity, name, dtype, shares[last], rates[last])]
    return []


def _is_passing(checks: Curve, first: int, last: int) -> bool:
    """A warm-up begins with updates that are lost, and a decay ends with them."""
    rates: Floats = checks["lost_at_lr"]
    peak = rates[: last + 1].max()
    is_warming_up = rates[last] > rates[first] or (
        checks["below_initial_lr"][last] == 1 and rates[last] == peak
    )
    return bool(is_warming_up or rates[last] < min(rates[first], peak / 2))


def _is_slowing_down(checks: Curve, first: int, dtype: str) -> bool:
    """Whether the updates have only shrunk as the run converged."""
    sound_rates = checks["lost_at_lr"][:first][checks["lost_share"][:first] < _SOUND]
    if dtype not in _HALF_PRECISION:
        return len(sound_rates) > 0 or checks.step_at(0) > _FIRST_CHECKS_STEPS
    return bool((sound_rates < _SIMILAR_RATE * checks["lost_at_lr"][first]).any())


def summarize(finding: Finding) -> Summary:
    if finding.evidence.get("dtype") in ("float32", "float64"):
        return CHECK.summary(finding)._replace(advice="Raise the learning rate")
    return CHECK.summary(finding)
