"""The guard itself has held the run back, by clipping or by skipping."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymonitor.diagnosis.curve import Curve, Flags, Floats, Rows, runs_of
from pymonitor.diagnosis.evidence import Context, Evidence, Words, words
from pymonitor.diagnosis.finding import counted
from pymonitor.diagnosis.registry import Check
from pymonitor.diagnosis.view import RunView
from pymonitor.policy import as_flag
from pymonitor.records import REASONS, Severity

CHECK = Check(
    code="throttled",
    reads=("curve",),
    headline="the guard has held training back since step {step}",
    advice="Check the policy",
    role="symptom",
    precedence=270,
    once_per=("kind", "reason"),
    hindsight_steps=100,
)


# Over fewer steps, a share says little.
_SHORTEST_WINDOW = 50
# Fewer are single events, which have findings of their own.
_MIN_CLIPPED, _MIN_SKIPPED = 5, 10
# The run is held back if it loses this share of its gradient, or of its steps.
_REMOVED_SHARE, _SKIPPED_SHARE = 0.5, 0.05
# The default rule clips a lasting change for about one window, which can lie across three.
_PASSING_ROWS = 3 * _SHORTEST_WINDOW
# The steps over which Adam averages the squared gradient, with its default betas.
_ADAM_MEMORY = 1000
# Below this, a clipped gradient is as small as Adam's eps, which makes up for nothing.
_LEAST_COEFFICIENT = 1e-6

_SPIKES = (
    "They were spikes. If those batches are sound, {logging} with no {max_norm} lets "
    "them through. If they are corrupt, fix the data."
)
_NONFINITE = "Their values were not finite, so no setting would help: fix the cause."
_ADVICE = {
    "max_norm": "That is the fixed ceiling: {max_norm}, or the trainer's own setting. Unless it "
    "is meant, remove it, or raise it above the norms of those steps, whose median is {norm:.3g}.",
    "adaptive": "That is the ceiling of {adaptive}. If the large gradients are part of the task, "
    "leave {max_norm} out.",
    "overshoot": "The gradients showed this learning rate to be unstable. Normalise the inputs or "
    "lower the rate. If the run is known to do well without the limit, {logging} lifts it.",
    "running_stats": "Their batches made the running statistics jump or overflow. If those "
    "batches are sound, {logging} lets the finite ones through.",
    **dict.fromkeys(("grad_spike", "loss_spike"), _SPIKES),
    **dict.fromkeys(("nonfinite_loss", "nonfinite_grad"), _NONFINITE),
}


class _Stretch(NamedTuple):
    first_step: int
    last_step: int
    first_touched: int
    rows: int
    touched: int
    lost: float  # of the steps or of the gradient
    whole: float
    median_norm: float  # of the steps that were touched

    def followed_by(self, rest: "_Stretch") -> "_Stretch":
        return self._replace(
            last_step=rest.last_step,
            rows=self.rows + rest.rows,
            touched=self.touched + rest.touched,
            lost=self.lost + rest.lost,
            whole=self.whole + rest.whole,
        )


@dataclass(frozen=True)
class Throttled(Evidence):
    kind: str
    reason: str | None
    longest: _Stretch
    latest: _Stretch
    other_stretches: int

    def describe(self, context: Context) -> Words:
        first, last, _, rows, touched, lost, whole, norm = self.longest
        share, steps = lost / whole, f"{touched:,} of {rows:,} steps"
        what = f"skipped {steps}"
        if self.kind == "clipped":
            removed = "over 99%" if share > 0.99 else f"{share:.0%}"
            what = f"removed {removed} of the gradient, by clipping {steps}"
        if others := self.other_stretches:
            what += f", and much the same in {counted(others, 'more stretch', 'more stretches')}"
        return words(
            f"From step {first} to step {last} the guard {what}.",
            _ADVICE.get(self.reason or "", "").format(
                norm=norm,
                logging=context.how_to_set("on_spike", "log"),
                adaptive=context.how_to_set("max_norm", "auto"),
                max_norm=as_flag("max_norm") if context.way_in == "command" else "max_norm",
            ),
            count=touched,
            reason=self.reason,
            from_step=first,
            to_step=last,
            kind=self.kind,
            share=share,
            other_stretches=others,
        )

    def with_stretch(self, stretch: _Stretch, goes_on: bool) -> "Throttled":
        latest = self.latest.followed_by(stretch) if goes_on else stretch
        longest = max(self.longest, latest, key=lambda each: each.rows)
        others = self.other_stretches + (not goes_on)
        return replace(self, longest=longest, latest=latest, other_stretches=others)


class _Toll(NamedTuple):
    """For each row."""

    touched: Flags
    lost: Floats
    whole: Floats


def detect(run: RunView, earlier: list[Throttled]) -> list[Throttled]:
    curve = run.recent
    if not curve.is_guarded:
        return earlier
    found = {(each.kind, each.reason): each for each in earlier}
    first_new, stop_new = curve["step"].searchsorted([run.settled_before, run.open_from])
    for kind, toll, held in (_skips(curve), _clips(curve)):
        for start, stop in held:
            reasons = curve["reason"][start:stop][toll.touched[start:stop]].astype(int)
            reason = REASONS[np.bincount(reasons.clip(0)).argmax()]
            rows = slice(max(start, first_new), min(stop, stop_new))
            if not toll.touched[rows].any():
                continue
            stretch = _measure(curve, toll, rows)
            if known := found.get((kind, reason)):
                goes_on = known.latest.last_step + 1 == stretch.first_step
                found[kind, reason] = known.with_stretch(stretch, goes_on)
            else:
                step = stretch.first_touched
                found[kind, reason] = Throttled(step, "warning", kind, reason, stretch, stretch, 0)
    return [replace(each, severity=_severity(each)) for each in found.values()]


def _severity(found: Throttled) -> Severity:
    """The guard soon accepts large batches that go on coming, and the loss tells of the others."""
    are_spikes = found.kind == "clipped" and found.reason in ("grad_spike", "loss_spike")
    return "info" if are_spikes and found.longest.rows <= _PASSING_ROWS else "warning"


def _skips(curve: Curve) -> tuple[str, _Toll, Rows]:
    skipped = curve.where("action", "skip") & ~curve.is_routine_skip()
    toll = _Toll(skipped, skipped.astype(float), np.ones(len(curve)))
    return "skipped", toll, _held_stretches(toll, _MIN_SKIPPED, _SKIPPED_SHARE)


def _clips(curve: Curve) -> tuple[str, _Toll, Rows]:
    clipped = curve.where("action", "clip")
    norms = np.where(clipped | curve.where("action", "apply"), curve["grad_norm"], 0)
    kept = np.where(clipped, norms * curve["clip_coef"], norms)
    # Adam makes up for the usual clipping, and feels only what goes beyond it.
    is_made_up = curve.has("scale_invariant").any()
    felt = np.minimum(kept / _usual_coefficients(curve, clipped), norms) if is_made_up else kept
    # So that one huge spike among mild clips does not pass for all of the gradient.
    capped = np.minimum(norms - felt, np.sort(norms - felt)[-_MIN_CLIPPED:][:1])
    held = _held_stretches(_Toll(clipped, capped, felt + capped), _MIN_CLIPPED, _REMOVED_SHARE)
    return "clipped", _Toll(clipped, norms - kept, norms), held


def _usual_coefficients(curve: Curve, clipped: Flags) -> Floats:
    """For each row, the geometric mean of those that Adam still remembers."""
    sums = np.cumsum(np.log(np.where(clipped, curve["clip_coef"].clip(_LEAST_COEFFICIENT), 1)))
    sums[_ADAM_MEMORY:] -= sums[:-_ADAM_MEMORY].copy()
    usual: Floats = np.exp(sums / np.arange(1, len(sums) + 1).clip(max=_ADAM_MEMORY))
    return usual


def _held_stretches(toll: _Toll, min_touched: int, min_share: float) -> Rows:
    """Those in which enough steps were touched and enough of the whole was lost.

    They are made of overlapping windows, which double in length so that rare events count too.
    """
    rows, half = len(toll.touched), _SHORTEST_WINDOW // 2
    is_held = np.zeros(rows, dtype=bool)
    while (toll.touched & ~is_held).sum() >= min_touched:
        # What a shorter window has found must not make a longer one around it count.
        starts = np.arange(0, rows, half)
        halves = [np.add.reduceat(np.where(is_held, 0, part), starts) for part in toll]
        counts, losses, totals = (part + np.append(part[1:], 0) for part in halves)
        # A window that is not yet full must hold whatever ordinary steps are still to come.
        totals += (starts + 2 * half - rows).clip(0) * np.median(toll.whole - toll.lost)
        is_window_held = (counts >= min_touched) & (losses >= min_share * totals)
        is_half_held = is_window_held | np.append(False, is_window_held[:-1])
        is_held |= is_half_held.repeat(half)[:rows]
        if (half := 2 * half) >= rows:
            break
    return runs_of(is_held)


def _measure(curve: Curve, toll: _Toll, rows: slice) -> _Stretch:
    stretch, touched = curve.take(rows), toll.touched[rows]
    return _Stretch(
        stretch.step_at(0),
        stretch.step_at(-1),
        stretch.step_at(touched.argmax()),
        len(stretch),
        int(touched.sum()),
        toll.lost[rows].sum(),
        toll.whole[rows].sum(),
        float(np.median(stretch["grad_norm"][touched])),
    )
