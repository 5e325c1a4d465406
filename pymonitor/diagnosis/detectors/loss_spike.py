"""The loss jumped and came back."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.excursions import NOISE_ROWS, Excursion, Series
from pymonitor.diagnosis.finding import counted, found
from pymonitor.formats.curve import Flags, Floats, Rows
from pymonitor.records import Finding, Severity


def detect(series: Series, spikes: list[Excursion]) -> Iterator[Finding]:
    is_ordinary = np.ones(len(series), dtype=bool)
    for spike in spikes:
        is_ordinary[spike.start : min(spike.end, spike.start + NOISE_ROWS)] = False
    starts = np.array([spike.start for spike in spikes])
    heights = np.array([spike.height for spike in spikes])
    places = _places_in_epochs(series, starts)
    routine = []
    for spike, place in zip(spikes, places, strict=True):
        near = slice(max(spike.start - NOISE_ROWS, 0), min(spike.start + NOISE_ROWS, len(series)))
        alike = (starts >= near.start) & (starts < near.stop) & (heights > spike.height / 10)
        is_frequent = alike.sum() >= max(5, (near.stop - near.start) / 20)
        is_from_order = (abs(places - place) <= 1).sum() >= 3 and not _is_huge(series, spike)
        if is_frequent or is_from_order:
            routine.append(spike)
        elif severity := _severity(series, spike, near, is_ordinary):
            yield _describe(series, spike, severity)
    if routine:
        yield _describe_routine(series, routine)


def _places_in_epochs(series: Series, rows: Rows) -> Floats:
    """How far into its epoch each row is, or NaN with too few epochs to tell."""
    firsts = np.append(0, series.curve.epoch_starts())
    if len(firsts) < 3:
        return np.full(len(rows), np.nan)
    places: Floats = (rows - firsts[firsts.searchsorted(rows, "right") - 1]).astype(np.float64)
    return places


def _is_huge(series: Series, spike: Excursion) -> bool:
    return spike.height > 10 * max(abs(series.first_level), abs(spike.level))


def _severity(series: Series, spike: Excursion, near: slice, is_ordinary: Flags) -> Severity | None:
    """`None` for the tail of the batch noise around it."""
    others = series.values[near][is_ordinary[near]]
    progress = series.progress_to(spike.level)
    is_noisy = len(others) > 5 and np.median(np.abs(np.diff(others))) > 0.15 * abs(spike.level)
    if not is_noisy:
        return "warning" if spike.height > max(abs(spike.level) / 2, progress / 20) else "info"
    if spike.level > 0 and others.min() > 0:
        # Near zero the noise multiplies the loss, and has a long tail.
        spread = np.quantile(np.abs(np.diff(np.log(others))), 0.75)
        # A level from the first few rows may be one lucky batch.
        level = max(spike.level, np.median(series.values[:20]) if spike.start < 10 else 0)
        is_beyond_noise = np.log(spike.peak / level) > 3 * spread
    else:
        is_beyond_noise = spike.height > 4 * np.quantile(np.abs(np.diff(others)), 0.95)
    lasts = spike.end - spike.start >= 5
    if spike.height > progress * (0.5 if lasts else 1) and is_beyond_noise:
        return "warning"
    return "info" if spike.height > progress / 4 and is_beyond_noise else None


def _describe(series: Series, spike: Excursion, severity: Severity) -> Finding:
    curve = series.curve
    step, rows = curve.step_at(spike.start), slice(spike.start, spike.end)
    top = spike.start + int(series.values[rows].argmax())
    # In the logged units, which `values` need not be.
    peak = curve["loss"][top]
    level = spike.level * peak / series.values[top] if series.values[top] else spike.level
    recovery = curve.step_at(spike.end) - step if spike.end < len(series) else None
    outcome = (
        "The log ends too soon to say whether it recovers."
        if recovery is None
        else f"It was back after {counted(recovery, 'step')}."
    )
    if not curve.is_guarded:
        advice = "If it recurs, look at the batches at this step, and at the learning rate."
    elif curve.take(slice(top, top + 1)).where("action", "apply")[0]:
        advice = "The update was applied. If it recurs, look at the batch and the learning rate."
    else:
        advice = "The guard limited the update. Look at this step's batch."
    return found(
        "loss_spike",
        severity,
        step,
        f"The loss rose from {level:.4g} to {peak:.4g}. {outcome} {advice}",
        level=level,
        peak=peak,
        peak_step=curve.step_at(top),
        recovery_steps=recovery,
    )


def _describe_routine(series: Series, spikes: list[Excursion]) -> Finding:
    steps = [series.curve.step_at(spike.start) for spike in spikes]
    # A schedule of tasks is regular, and corruption is not.
    is_random = np.unique(np.diff(steps), return_counts=True)[1].max(initial=0) < len(steps) / 2
    is_huge = sum(_is_huge(series, spike) for spike in spikes) > len(spikes) / 2
    return found(
        "loss_spike",
        "warning" if is_random and is_huge else "info",
        steps[0],
        f"The loss jumps so often or so regularly ({counted(len(steps), 'time')}) that the cause "
        "is in the data: its order, a second task on another scale, or corrupt samples. Check that "
        "this is meant, and shuffle.",
        count=len(steps),
        steps=steps[:100],
    )
