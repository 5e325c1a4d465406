"""The loss jumped and came back."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymonitor.checks.curve import rate_change, recurring_spike
from pymonitor.checks.curve.excursions import NOISE_ROWS, Excursion, Series
from pymonitor.checks.curve.rate_change import RateChange
from pymonitor.diagnosis.curve import Flags, Floats, Rows
from pymonitor.diagnosis.finding import counted, found
from pymonitor.diagnosis.registry import Check, Summary
from pymonitor.records import Finding, Severity

CHECK = Check(
    code="loss_spike",
    reads=("curve",),
    headline="the loss spiked at step {step}",
    advice="Look at the batch and the learning rate",
    role="symptom",
    precedence=260,
    once_per=("origin", "peak_step"),
)

# In multiples of the untrained model's loss. Weights and heavy tails seldom reach the second.
_HUGE, _ABSURD = 10, 1000
_FIRST_ROWS = 10
# Spikes of one size are part of the task if there are this many, this close on average.
_MIN_RECURRING, _WIDEST_SPACING = 8, 150
_MIN_PERIODS = 5
_BRIEF_ROWS = 3
UNEXPLAINED = "The curve does not show why. If it recurs, look at the batch and the learning rate."


def detect(series: Series, spikes: list[Excursion]) -> Iterator[Finding]:
    if not spikes:
        return
    is_ordinary = np.ones(len(series), dtype=bool)
    for spike in spikes:
        is_ordinary[spike.start : min(spike.end, spike.start + NOISE_ROWS)] = False
    routine, after_rate = [], []
    for spike, is_routine in zip(spikes, _are_routine(series, spikes), strict=True):
        change = rate_change.before(series, spike.start)
        if is_routine:
            routine.append(spike)
            after_rate += [change] if change and (change.is_jump or change.is_restart) else []
        elif severity := _severity(series, spike, is_ordinary):
            is_expected = _is_expected(series, spike, change)
            yield _describe(series, spike, "info" if is_expected else severity, change)
    if routine:
        yield _describe_routine(series, routine, after_rate)


def _are_routine(series: Series, spikes: list[Excursion]) -> Iterator[bool]:
    """Whether each is one of a pattern, which gets one finding for all of its spikes."""
    starts = np.array([spike.start for spike in spikes])
    heights = np.array([spike.height for spike in spikes])
    is_brief = np.array([_is_brief(series, spike) for spike in spikes])
    places = _places_in_epochs(series, starts)
    for spike, place, brief in zip(spikes, places, is_brief, strict=True):
        near, alike = _around(series, spike), heights > spike.height / 10
        nearby = alike & (starts >= near.start) & (starts < near.stop)
        is_frequent = nearby.sum() >= max(5, (near.stop - near.start) / 20)
        enough = max(_MIN_RECURRING, len(series) / _WIDEST_SPACING)
        is_recurring = brief and (alike & is_brief).sum() >= enough
        is_from_order = (abs(places - place) <= 1).sum() >= 3 and not _is_over(_HUGE, series, spike)
        yield bool(
            is_frequent
            or is_recurring
            or is_from_order
            or (_is_on_a_beat(spike.start, starts[alike]) and not _is_over(_ABSURD, series, spike))
        )


def _is_brief(series: Series, spike: Excursion) -> bool:
    rows = series.values[spike.start : spike.end]
    return bool((rows > spike.level + spike.height / 10).sum() <= _BRIEF_ROWS)


def _around(series: Series, spike: Excursion) -> slice:
    return slice(max(spike.start - NOISE_ROWS, 0), min(spike.start + NOISE_ROWS, len(series)))


def _is_on_a_beat(start: int, starts: Rows) -> bool:
    """Whether the row keeps to a period that most of the others do, give or take a row."""
    if len(starts) <= _MIN_PERIODS:
        return False
    gaps = np.diff(starts)
    period = int(np.sort(gaps)[len(gaps) // 2])
    if period < 10 or (abs(gaps - period) <= 1).sum() < max(_MIN_PERIODS, len(gaps) / 2):
        return False
    return bool(((starts - start + 1) % period <= 2).sum() > _MIN_PERIODS)


def _places_in_epochs(series: Series, rows: Rows) -> Floats:
    """How far into its epoch each row is, or NaN with too few epochs to tell."""
    firsts = np.append(0, series.curve.epoch_starts())
    if len(firsts) < 3:
        return np.full(len(rows), np.nan)
    places: Floats = (rows - firsts[firsts.searchsorted(rows, "right") - 1]).astype(np.float64)
    return places


def _is_over(factor: float, series: Series, spike: Excursion) -> bool:
    # The middle of the run too, since a model that predicts 0 starts low where most targets are 0.
    scale = max(
        abs(series.first_level), abs(spike.level), abs(series.middle_level), series.least_rise
    )
    return spike.height > factor * scale


def _is_expected(series: Series, spike: Excursion, change: RateChange | None) -> bool:
    """At a restart, and before an optimizer has its bearings, a loss jumps and no harm is done."""
    if change and change.is_restart:
        return not _is_over(_HUGE, series, spike)
    if series.begins_midway or _is_over(_HUGE**2, series, spike):
        return False
    # A policy's loss leaps with each reward and a GAN's swells and ebbs, with no fall to undo.
    has_fallen = series.progress_to(spike.level) > abs(spike.level) / 2
    is_swell = spike.start < NOISE_ROWS and series.values[spike.start : spike.end].argmax() >= 5
    is_policy = spike.level < 0 or series.least_rise > 0
    if not has_fallen and (is_policy or (is_swell and not _is_over(_HUGE, series, spike))):
        return True
    if spike.start >= _FIRST_ROWS or len(later := series.values[spike.end :]) < NOISE_ROWS / 2:
        return False
    then, now = np.median(later[10:30]), np.median(later[-20:])
    return bool(now < then - abs(then) / 10)


def _severity(series: Series, spike: Excursion, is_ordinary: Flags) -> Severity | None:
    """`None` for the tail of the batch noise around it."""
    near = _around(series, spike)
    others = series.values[near][is_ordinary[near]]
    progress = series.progress_to(spike.level)
    later, raised = series.values[spike.end :], spike.level + spike.height / 3
    if len(later) >= 10 and np.median(later[-20:]) > raised and np.median(later[:20]) > raised:
        return None  # one low batch ended it, and the loss is in fact on a new level
    is_noisy = len(others) > 5 and np.median(np.abs(np.diff(others))) > 0.15 * abs(spike.level)
    if not is_noisy:
        return "warning" if spike.height > max(abs(spike.level) / 2, progress / 20) else "info"
    if spike.level > 0 and others.min() > 0:
        # Near zero the noise multiplies the loss, and has a long tail.
        spread = np.quantile(np.abs(np.diff(np.log(others))), 0.75)
        # A level from the first few rows may be one lucky batch.
        level = max(spike.level, np.median(series.values[:20]) if spike.start < _FIRST_ROWS else 0)
        is_beyond_noise = np.log(spike.peak / level) > 3 * spread
    else:
        is_beyond_noise = spike.height > 4 * np.quantile(np.abs(np.diff(others)), 0.95)
    lasts = spike.end - spike.start >= 5
    if spike.height > max(progress * (0.5 if lasts else 1), abs(spike.level)) and is_beyond_noise:
        return "warning"
    return "info" if spike.height > progress / 4 and is_beyond_noise else None


def _describe(
    series: Series, spike: Excursion, severity: Severity, change: RateChange | None
) -> Finding:
    curve = series.curve
    step, rows = curve.step_at(spike.start), slice(spike.start, spike.end)
    top = spike.start + int(series.values[rows].argmax())
    # In the logged units, which `values` need not be.
    peak = curve["loss"][top]
    level = spike.level * peak / series.values[top] if series.values[top] else spike.level
    recovery = curve.step_at(spike.end) - step if spike.end < len(series) else None
    sentences = [
        f"The loss rose from {level:.4g} to {peak:.4g}.",
        "The log ends too soon to say whether it recovers."
        if recovery is None
        else f"The spike lasted {counted(recovery, 'step')}.",
    ]
    if curve.is_guarded:
        is_applied = curve.take(slice(top, top + 1)).where("action", "apply")[0]
        sentences += ["The update was applied." if is_applied else "The guard limited the update."]
    # A rate that creeps up says nothing about a spike that is gone at once.
    if change and not (change.is_jump or change.is_restart or spike.end - spike.start > 1):
        change = None
    sentences.append(change.describe() if change else _where_to_look(series, spike))
    return found(
        "loss_spike",
        severity,
        step,
        " ".join(sentences),
        level=level,
        peak=peak,
        peak_step=curve.step_at(top),
        recovery_steps=recovery,
        **(change.evidence() if change else {}),
    )


def with_known_causes(findings: list[Finding]) -> list[Finding]:
    """The batches are inspected apart from the curve, and may explain what it cannot."""
    corrupt = [finding for finding in findings if finding.code == "bad_samples"]
    steps = {step for f in corrupt for step, _ in (*f.evidence.get("positions", ()), (f.step, 0))}
    cause = "Its batch looks corrupt: see the bad_samples finding."
    if corrupt:
        findings = [recurring_spike.with_samples(finding, corrupt[0]) for finding in findings]
    return [
        replace(f, message=f.message.replace(UNEXPLAINED, cause)) if f.step in steps else f
        for f in findings
    ]


def _where_to_look(series: Series, spike: Excursion) -> str:
    if _has_clean_inputs(series, spike):
        return (
            "Its inputs were checked and showed nothing. If it recurs, try a lower learning rate."
        )
    return UNEXPLAINED


def _has_clean_inputs(series: Series, spike: Excursion) -> bool:
    """Only the first step counts: on later ones, sound batches may meet damaged weights."""
    detail = series.curve.details.get(series.curve.step_at(spike.start), {})
    return bool(detail.get("inputs_are_clean"))


def _describe_routine(
    series: Series, spikes: list[Excursion], after_rate: list[RateChange]
) -> Finding:
    steps = [series.curve.step_at(spike.start) for spike in spikes]
    # A schedule of tasks is regular, and corruption is not.
    is_random = np.unique(np.diff(steps), return_counts=True)[1].max(initial=0) < len(steps) / 2
    is_absurd = sum(_is_over(_ABSURD, series, spike) for spike in spikes) > len(spikes) / 2
    if len(after_rate) > len(spikes) / 2:
        cause = f"{len(after_rate):,} of them follow a rise in the learning rate, the likely cause."
    elif sum(_has_clean_inputs(series, spike) for spike in spikes) > len(spikes) / 2:
        cause = (
            "Their inputs were checked and showed nothing. Unless the task has rare hard cases, "
            "try a lower learning rate."
        )
    elif is_random or len(steps) < 3:
        cause = (
            "The curve does not show why: rare but sound samples, corrupt ones and too high a "
            "learning rate can all do this."
        )
    else:
        cause = (
            "The jumps are regular, so look for what has the same period, such as a schedule, a "
            "second task or the order of the data, and check that it is meant."
        )
    return found(
        "loss_spike",
        "warning" if is_random and is_absurd else "info",
        steps[0],
        f"The loss jumps again and again ({counted(len(steps), 'time')}), up to "
        f"{max(spike.peak for spike in spikes):.4g}. {cause}",
        count=len(steps),
        steps=steps[:100],
    )


def summarize(finding: Finding) -> Summary:
    headline, advice = CHECK.summary(finding)
    if "lr_step" in finding.evidence:
        advice = "Check the learning rate, which had been going up"
    elif layers := finding.evidence.get("layers"):
        advice = f"Look at {layers[0]}, which moved first"
    return Summary(headline, advice)
