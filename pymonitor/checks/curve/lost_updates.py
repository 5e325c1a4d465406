"""Updates are too small for the weights' precision, and round to nothing."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.curve import Curve, Floats
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check, Summary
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
_SMALLEST_STEP = {"bfloat16": "1/256", "float16": "1/2000", "float32": "6e-8"}


def detect(curve: Curve) -> Iterator[Finding]:
    checks = curve.take(curve.has("lost_share"))
    shares, rates, steps = checks["lost_share"], checks["lost_at_lr"], checks["step"]
    is_lost = shares >= _LOST
    for last in np.flatnonzero(is_lost).tolist():
        # One check may meet an odd batch, and the first steps are too close to show a schedule.
        first = last - (1 if steps[last] - steps[last - 1] >= 10 else 2)
        if first < 0 or not is_lost[first:last].all() or _is_passing(checks, first, last):
            continue
        detail = checks.details.get(checks.step_at(last), {})
        if "lost_dtype" in detail and not _is_slowing_down(checks, first, detail["lost_dtype"]):
            # A schedule that has come down in steps, or to its floor, meant to slow the run.
            was_cut = ((shares[:first] < _SOUND) & (rates[:first] > rates[last])).any()
            severity: Severity = "info" if was_cut else "warning"
            yield _describe(severity, checks.step_at(first), shares[last], rates[last], detail)
            return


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
    if dtype not in ("bfloat16", "float16"):
        return len(sound_rates) > 0 or checks.step_at(0) > 100
    return bool((sound_rates < 3 * checks["lost_at_lr"][first]).any())


def _describe(
    severity: Severity, step: int, share: float, rate: float, detail: dict[str, str]
) -> Finding:
    dtype, name = detail["lost_dtype"], detail["lost_most"]
    fix = (
        "Keep the weights in float32 and use autocast for the speed, or use an optimizer with "
        "master weights, Kahan summation or stochastic rounding."
        if dtype in ("bfloat16", "float16")
        else "Raise the learning rate, and check the scale of the loss and of these weights."
    )
    return found(
        "lost_updates",
        severity,
        step,
        f"At a learning rate of {rate:.3g}, {share:.0%} of the gradient falls on {dtype} weights "
        f"that the update leaves exactly as they were, most of all in {name}. In {dtype}, a change "
        f"below about {_SMALLEST_STEP.get(dtype, 'the last digit')} of a weight rounds to nothing. "
        f"{fix}",
        parameter=name,
        dtype=dtype,
        share=share,
        lr=rate,
    )


def summarize(finding: Finding) -> Summary:
    if finding.evidence.get("dtype") in ("float32", "float64"):
        return CHECK.summary(finding)._replace(advice="Raise the learning rate")
    return CHECK.summary(finding)
