"""The run is non-finite or frozen, up to its end."""

import numpy as np

from pymonitor.checks.curve.excursions import Excursion, Series
from pymonitor.diagnosis.curve import Curve, Flags
from pymonitor.diagnosis.finding import counted, found
from pymonitor.diagnosis.registry import Check, Summary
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

_FROZEN_ROWS = 20
_FLAT_ROWS = 100


def detect(curve: Curve, series: Series, excursions: list[Excursion]) -> list[Finding]:
    finding = _nonfinite(curve) or _frozen(series) or _collapsed(series, excursions)
    return [finding] if finding else []


def _nonfinite(curve: Curve) -> Finding | None:
    bad_loss = curve.is_nonfinite("loss")
    is_bad = bad_loss | curve.is_nonfinite("grad_norm") | curve.where("action", "skip")
    start = start_of_final(is_bad)
    rows = len(curve) - start
    if bad_loss[-1] and not (curve.is_guarded or curve["scaler_skipped"][-1] == 1):
        enough = 1  # nothing stood between the NaN and the weights
    elif bad_loss[-1] or (curve.is_guarded and not curve.where("reason", "overflow")[-1]):
        enough = 10
    else:
        enough = 30  # a loss scaler starts high, and halves its way down
    if rows < enough:
        return None
    if curve.is_guarded:
        what = f"Every step from here on was skipped ({rows:,} in all)"
        is_data_cleared = curve.details.get(curve.step_at(start), {}).get("inputs_are_clean")
        suspects = "the model and the loss" if is_data_cleared else "the data and the forward pass"
        advice = f"If the weights are finite, look at {suspects}. If not, go"
    else:
        subject = "loss" if bad_loss[-1] else "gradient norm"
        what = f"The {subject} is not finite from here to the end ({counted(rows, 'row')})"
        advice = "Go"
        if start_of_final(np.equal(curve["loss"], 0)) < len(curve) - 1:
            what += ", and the loss of 0 is how some trainers log a NaN"
    message = f"{what}, so nothing is learned. {advice} back to a checkpoint before this step."
    return found("dead_run", "error", curve.step_at(start), message, kind="nonfinite", rows=rows)


def _frozen(series: Series) -> Finding | None:
    if len(series) < _FROZEN_ROWS:
        return None
    values, curve = series.values, series.curve
    no_gradient = start_of_final(np.equal(curve["grad_norm"], 0))
    constant = start_of_final(np.equal(values, values[-1]))
    if len(series) - no_gradient >= _FROZEN_ROWS:
        start, what = no_gradient, "Every gradient is exactly 0"
    elif len(series) - constant >= _FROZEN_ROWS and _is_abrupt(series, constant):
        start, what = constant, f"The loss is exactly {values[-1]:.4g}"
    else:
        return None
    if start and (_has_fitted(series, start) or _has_paused_before(series, start)):
        return None
    suspects = (
        "a detached or fully masked loss, a NaN logged as 0, dead units, or no reward at all"
        if values[-1] == 0
        else "dead or saturated units, or a loss that is detached from the weights"
    )
    return found(
        "dead_run",
        "error",
        curve.step_at(start),
        f"{what} from here to the end ({counted(len(series) - start, 'row')}), so nothing is "
        f"learned. Look for {suspects}.",
        kind="frozen",
        rows=len(series) - start,
        loss=values[-1],
    )


def _has_fitted(series: Series, start: int) -> bool:
    """Whether the loss rests at its floor, and came down to it rather than dropping out."""
    before, rest = series.values[max(start - 10, 0) : start], np.median(series.values[start:])
    first = max(series.first_level, series.values[0])  # it may fit within the first few steps
    fall = first - rest
    # The floor of a negated reward or similarity is not at zero.
    is_at_floor = abs(rest) < first / 50 or (rest < 0 and fall > -rest / 2)
    if not is_at_floor or rest > before.max():
        return False
    last_drop = before[-1] - rest
    was_on_its_way = last_drop < min(fall / 2, before[0] - before[-1])
    return bool(was_on_its_way or before.min() - rest < fall / 50)


def _has_paused_before(series: Series, start: int) -> bool:
    """With sparse rewards the loss is 0 for long stretches, and then comes back."""
    is_zero = series.values[:start] == 0
    edges = np.flatnonzero(np.diff(is_zero, prepend=False, append=False)).reshape(-1, 2)
    longest = np.diff(edges).max(initial=0)
    return bool(series.values[-1] == 0 and len(series) - start < 5 * longest)


def _is_abrupt(series: Series, start: int) -> bool:
    """A run that converges comes to rest slowly, and one that is rounded still has gradients."""
    norms = series.curve["grad_norm"][start:]
    if (norms > 0).mean() > 0.5 and (series.curve.is_guarded or np.ptp(norms) > 0):
        return False
    before = series.values[max(start - 10, 0) : start + 1]
    return start == 0 or bool(np.median(np.abs(np.diff(before))) > abs(before[-1]) / 200)


def _collapsed(series: Series, excursions: list[Excursion]) -> Finding | None:
    """An explosion can kill every unit, and leave the loss of a constant guess with no NaN."""
    blow_up = next((e for e in reversed(excursions) if e.height > 10 * abs(e.level)), None)
    if blow_up is None or blow_up.peak < 3 * series.first_level:
        return None
    after = series.values[blow_up.start :]
    if len(tail := after[len(after) // 3 :]) < _FLAT_ROWS:
        return None
    stages = [np.median(part) for part in np.array_split(tail, 4)]
    rest = float(np.median(tail))
    # A loss that stays where it jumped to has a new task, and one near zero has fitted it.
    if blow_up.peak < 3 * rest or rest < max(series.first_level / 1000, -blow_up.level):
        return None
    is_flat = np.ptp(stages) < abs(rest) / 50
    # What comes back to a level that it had already settled at is not dead.
    has_lost_ground = blow_up.start < 10 or rest > blow_up.level + abs(blow_up.level) / 2
    shares = [d["zero_share"] for d in series.curve.details.values() if "zero_share" in d]
    has_dead_tensors = len(shares) > 1 and shares[-1] >= 0.5 > shares[0]
    if not (is_flat and (has_dead_tensors if shares else has_lost_ground)):
        return None
    step = series.curve.step_at(blow_up.start)
    return found(
        "dead_run",
        "error",
        step,
        f"The loss exploded to {blow_up.peak:.4g}, then settled at {rest:.4g} and has not improved "
        "since. That is how a network looks whose units have died, and that makes one guess for "
        "every input. Restart from before this step, with normalised inputs and a lower rate.",
        kind="collapsed",
        peak=blow_up.peak,
        loss=rest,
    )


def start_of_final(flags: Flags) -> int:
    """Where the run of true flags at the end begins."""
    return len(flags) - int(np.append(flags[::-1], False).argmin())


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
