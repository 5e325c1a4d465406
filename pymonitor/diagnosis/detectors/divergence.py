"""The loss rose and did not come back."""

import numpy as np

from pymonitor.diagnosis.excursions import NOISE_ROWS, Excursion, Series
from pymonitor.diagnosis.finding import counted, found
from pymonitor.records import Finding, Severity

# A shorter rise at the end of a log may yet turn out to be a spike.
_LASTING_ROWS = 20


def detect(
    series: Series, excursions: list[Excursion], ends_dead: bool
) -> tuple[list[Finding], list[Excursion]]:
    """Also returns the excursions that are left to be spikes."""
    findings, spikes = [], []
    for excursion in excursions:
        if not _is_for_good(series, excursion, ends_dead):
            spikes.append(excursion)
            continue
        findings.append(_describe(series, excursion))
        if findings[-1].severity == "error":
            return findings, spikes
    if rise := _slow_rise(series):
        finding = _describe(series, rise)
        if not any(f.severity != "info" or f.step >= finding.step for f in findings):
            findings.append(finding)
    return findings, spikes


def _is_for_good(series: Series, excursion: Excursion, ends_dead: bool) -> bool:
    if excursion.end < len(series):
        return False
    rows = excursion.end - excursion.start
    is_exploding = rows >= 3 and series.values[-1] - excursion.level > 10 * abs(excursion.level)
    return rows >= min(_LASTING_ROWS, max(len(series) / 3, 5)) or is_exploding or ends_dead


def _slow_rise(series: Series) -> Excursion | None:
    """One that the usual level has followed, step by step."""
    values, size = series.values, max(10, len(series) // 200)
    if len(values) < 5 * size:
        return None
    skipped = len(values) % size
    blocks = np.median(values[skipped:].reshape(-1, size), axis=1)
    best = int(blocks.argmin())
    level = float(np.median(blocks[max(best - 2, 0) : best + 3]))
    middle = skipped + best * size
    around = values[max(middle - NOISE_ROWS // 2, 0) : middle + NOISE_ROWS // 2]
    noise = float(np.quantile(np.abs(np.diff(around)), 0.75))
    rise = blocks[-2:].min() - level
    if not rise > max(3 * noise, abs(level) / 4, series.progress_to(level) / 10):
        return None
    shows = level + min(rise / 10, max(abs(level) / 10, noise))
    start = skipped + size * (int(np.flatnonzero(blocks <= shows)[-1]) + 1)
    return Excursion(start, len(values), level, float(values[start:].max()), noise)


def _describe(series: Series, rise: Excursion) -> Finding:
    step = series.curve.step_at(rise.start)
    after = series.values[rise.start :]
    stages = np.array([np.median(p) for p in np.array_split(after, min(8, len(after)))])
    final = float(stages[-1])
    severity = _severity(series, rise, stages)
    message = f"The loss rose from {rise.level:.4g} and has not come back: it is now {final:.4g}."
    warned_at = _early_warning(series, rise.start)
    if warned_at is not None:
        message += (
            f" The gradient norm gave warning from step {warned_at}, "
            f"{counted(step - warned_at, 'step')} earlier."
        )
    if severity != "error":
        message += " If the data or the schedule changed here, that would explain it."
    elif rise.start < 10:
        message += " So early, suspect unnormalised inputs, or too high a rate with no warm-up."
    else:
        before = step if warned_at is None else warned_at
        message += f" Go back to a checkpoint before step {before} and lower the learning rate."
    return found(
        "divergence",
        severity,
        step,
        message,
        level=rise.level,
        peak=rise.peak,
        final=final,
        warning_step=warned_at,
    )


def _severity(series: Series, rise: Excursion, stages: np.ndarray) -> Severity:
    lost, progress = stages[-1] - rise.level, series.progress_to(rise.level)
    if lost < max(abs(rise.level) / 4, progress / 10):
        return "info"
    # As after a change of data: most of the jump is regained, and the loss is at its best since.
    is_relearning = (
        lost < rise.height / 2
        and stages[-1] < min(stages[0], stages.min() + lost / 10)
        and stages[-1] - series.first_level < 2 * abs(series.first_level)
    )
    is_small = lost < max(abs(rise.level) / 2, progress / 4)
    return "warning" if is_small or is_relearning else "error"


def _early_warning(series: Series, start: int) -> int | None:
    """The step from which the norm was high, with gaps of two rows at most, until the loss rose."""
    first = min(max(start - 200, 0), start // 2)
    norms = series.curve["grad_norm"][first:start]
    if (finite := norms[np.isfinite(norms)]).size < 10:
        return None
    high = np.flatnonzero(norms > 4 * np.quantile(finite, 0.25))
    breaks = np.flatnonzero(np.diff(high, prepend=-10, append=len(norms)) > 3)
    if len(high) - breaks[-1] < 3 or high[breaks[-1]] == 0:
        return None
    return series.curve.step_at(first + high[breaks[-1]])
