"""The guard itself has held the run back, by clipping or by skipping."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from pymonitor.diagnosis.curve import Curve, Flags, Floats
from pymonitor.diagnosis.finding import counted, found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import REASONS, Finding

CHECK = Check(
    code="throttled",
    reads=("curve",),
    headline="the guard has held training back since step {step}",
    advice="Check the policy",
    role="symptom",
    precedence=270,
    once_per=("kind", "reason"),
)

_SHORTEST_WINDOW = 50
# Fewer are single events, which have findings of their own.
_MIN_CLIPPED, _MIN_SKIPPED = 5, 10
_REMOVED_SHARE, _SKIPPED_SHARE = 0.5, 0.05

_SPIKES = (
    'They were spikes. If those batches are sound, Policy(on_spike="log") with no max_norm lets '
    "them through. If they are corrupt, fix the data."
)
_NONFINITE = "Their values were not finite, so no setting would help: fix the cause."
_ADVICE = {
    "max_norm": "That is the fixed ceiling: max_norm, or the trainer's own setting. Unless it is "
    "meant, remove it, or raise it above the norms of those steps, whose median is {norm:.3g}.",
    "adaptive": 'That is the ceiling of max_norm="auto". If the large gradients are part of the '
    "task, leave max_norm out.",
    "overshoot": "The gradients showed this learning rate to be unstable. Normalise the inputs or "
    'lower the rate. Policy(on_spike="log") lifts the limit.',
    "running_stats": "Their batches made the running statistics jump or overflow. If those "
    'batches are sound, Policy(on_spike="log") lets the finite ones through.',
    **dict.fromkeys(("grad_spike", "loss_spike"), _SPIKES),
    **dict.fromkeys(("nonfinite_loss", "nonfinite_grad"), _NONFINITE),
}


def detect(curve: Curve) -> Iterator[Finding]:
    if not curve.is_guarded:
        return
    # A loss scaler would have skipped these too, and a halt has its own error.
    is_routine = curve.where("reason", "overflow") | curve.where("reason", "halted")
    skipped = curve.where("action", "skip") & ~is_routine
    every = np.ones(len(curve))
    held = _stretches(skipped, _MIN_SKIPPED, skipped * every, every, _SKIPPED_SHARE)
    for rows, reason, others in _longest_by_reason(curve, skipped, held):
        what = f"skipped {skipped[rows].sum():,} of {rows.stop - rows.start:,} steps"
        evidence = {"kind": "skipped", "share": skipped[rows].mean(), "other_stretches": others}
        yield _describe(curve.take(rows), skipped[rows], what, reason, evidence)

    clipped = curve.where("action", "clip")
    if clipped.sum() < _MIN_CLIPPED:
        return
    norms = np.where(clipped | curve.where("action", "apply"), curve["grad_norm"], 0)
    kept = np.where(clipped, norms * curve["clip_coef"], norms)
    # So that one huge spike among mild clips does not pass for all of the gradient.
    removed = np.minimum(norms - kept, np.sort(norms - kept)[-_MIN_CLIPPED])
    held = _stretches(clipped, _MIN_CLIPPED, removed, kept + removed, _REMOVED_SHARE)
    for rows, reason, others in _longest_by_reason(curve, clipped, held):
        share = 1 - kept[rows].sum() / norms[rows].sum()
        what = (
            f"removed {'over 99%' if share > 0.99 else f'{share:.0%}'} of the gradient, by "
            f"clipping {clipped[rows].sum():,} of {rows.stop - rows.start:,} steps"
        )
        evidence = {"kind": "clipped", "share": share, "other_stretches": others}
        yield _describe(curve.take(rows), clipped[rows], what, reason, evidence)


def _stretches(
    touched: Flags, min_touched: int, lost: Floats, whole: Floats, min_share: float
) -> list[slice]:
    """Those in which enough steps were touched and enough of the whole was lost.

    They are made of overlapping windows, which double in length so that rare events count too.
    """
    is_held = np.zeros(len(touched), dtype=bool)
    half = _SHORTEST_WINDOW // 2
    while (touched & ~is_held).sum() >= min_touched:
        # What a shorter window has found must not make a longer one around it count.
        starts = np.arange(0, len(touched), half)
        halves = [np.add.reduceat(part * ~is_held, starts) for part in (touched * 1, lost, whole)]
        counts, losses, totals = (part + np.append(part[1:], 0) for part in halves)
        is_window_held = (counts >= min_touched) & (losses >= min_share * totals)
        is_half_held = is_window_held | np.append(False, is_window_held[:-1])
        is_held |= is_half_held.repeat(half)[: len(touched)]
        if (half := 2 * half) >= len(touched):
            break
    edges = np.flatnonzero(np.diff(is_held, prepend=False, append=False))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _longest_by_reason(
    curve: Curve, touched: Flags, stretches: list[slice]
) -> Iterator[tuple[slice, str | None, int]]:
    """Each with its commonest reason, and the number of other stretches that have the same."""
    by_reason: dict[str | None, list[slice]] = defaultdict(list)
    for rows in stretches:
        codes, counts = np.unique(curve["reason"][rows][touched[rows]], return_counts=True)
        by_reason[REASONS[max(int(codes[counts.argmax()]), 0)]].append(rows)
    for reason, alike in by_reason.items():
        yield max(alike, key=lambda rows: rows.stop - rows.start), reason, len(alike) - 1


def _describe(
    stretch: Curve, touched: Flags, what: str, reason: str | None, evidence: dict[str, Any]
) -> Finding:
    first, last = stretch.step_at(0), stretch.step_at(-1)
    message = f"From step {first} to step {last} the guard {what}"
    if others := evidence["other_stretches"]:
        message += f", and much the same in {counted(others, 'more stretch', 'more stretches')}"
    advice = _ADVICE.get(reason or "", "").format(norm=np.median(stretch["grad_norm"][touched]))
    return found(
        "throttled",
        "warning",
        stretch.step_at(touched.argmax()),
        f"{message}. {advice}".strip(),
        count=touched.sum(),
        reason=reason,
        from_step=first,
        to_step=last,
        **evidence,
    )
