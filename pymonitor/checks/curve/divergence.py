"""The loss rose and did not come back.

Healthy losses do that too, so a rise is an error only with a sign that the run is being lost.
"""

from typing import NamedTuple

import numpy as np

from pymonitor.checks.curve.excursions import NOISE_ROWS, Excursion, Series, block_medians
from pymonitor.checks.curve.rise import Rise
from pymonitor.diagnosis.finding import counted, found
from pymonitor.diagnosis.registry import Check, Summary
from pymonitor.records import SEVERITIES, Finding, Severity

CHECK = Check(
    code="divergence",
    reads=("curve",),
    headline="the loss rose at step {step} and has not come back",
    advice="Check a held-out metric",
    role="failure",
    precedence=220,
    once_per=("step",),
)

# A shorter rise at the end of a log may yet turn out to be a spike.
_LASTING_ROWS = 20
# In multiples of the untrained model's loss.
_FAR_WORSE, _EXPLODED = 10, 1000
UNEXPLAINED = "The rise was sudden, and the curve does not show its cause."


class _Reading(NamedTuple):
    severity: Severity
    explanation: str = ""
    covers_later_rises: bool = False


_UNSURE = "The curve cannot tell a fault from a change of task, so check a held-out metric."
_STAGES = "It rose in steps and held steady between them, as in a curriculum."
_RARE_BATCHES = (
    "That is the loss of a typical batch. Rare batches with a far larger loss outweigh it, and "
    "fitting them would explain the rise."
)
_RELEARNING = "It has regained most of the jump, as after a change of data or of the loss."
_NEVER_FELL = (
    "It had made no lasting fall before. The loss of a GAN, a policy or a warm-up can rise like "
    "this while all is well, so check a held-out metric."
)


def detect(
    series: Series, excursions: list[Excursion], ends_dead: bool
) -> tuple[list[Finding], list[Excursion]]:
    """Also returns the excursions that are left to be spikes."""
    findings: list[Finding] = []
    spikes: list[Excursion] = []
    is_covered = False
    for excursion in excursions:
        if not _is_for_good(series, excursion, spikes, ends_dead):
            spikes.append(excursion)
        elif not is_covered:
            rise = Rise(series, excursion)
            if rise.lost <= 0 and not ends_dead:  # only the noise of the level made it a rise
                continue
            reading = _read(rise, ends_dead)
            if _is_graver(reading, findings):
                findings.append(_describe(rise, reading))
            if reading.severity == "error":
                return findings, spikes
            is_covered = reading.covers_later_rises
    if not is_covered and (slow := _slow_rise(series)) and not _has_precedent(slow, spikes):
        reading = _read(rise := Rise(series, slow), ends_dead)
        step = series.curve.step_at(slow.start)
        if _is_graver(reading, findings) and all(f.step < step for f in findings):
            findings.append(_describe(rise, reading))
    return findings, spikes


def _is_graver(reading: _Reading, findings: list[Finding]) -> bool:
    """Each rise lasts to the end, so a later one is part of the earlier, and news only if worse."""
    return all(SEVERITIES.index(reading.severity) > SEVERITIES.index(f.severity) for f in findings)


def _is_for_good(
    series: Series, excursion: Excursion, spikes: list[Excursion], ends_dead: bool
) -> bool:
    if excursion.end < len(series):
        return False
    rows = excursion.end - excursion.start
    first, last = series.values[[excursion.start, -1]] - excursion.level
    is_exploding = rows >= 3 and last > max(10 * abs(excursion.level), 2 * first)
    is_lasting = rows >= min(_LASTING_ROWS, max(len(series) / 3, 5))
    return ends_dead or ((is_lasting or is_exploding) and not _has_precedent(excursion, spikes))


def _has_precedent(rise: Excursion, spikes: list[Excursion]) -> bool:
    """Twice already the run came back from about as high and as long a rise, as with restarts."""
    rows = rise.end - rise.start
    alike = (
        spike.end <= rise.start
        and spike.height > rise.height / 2
        and spike.end - spike.start > rows / 3
        for spike in spikes
    )
    return sum(alike) >= 2


def _slow_rise(series: Series) -> Excursion | None:
    """One that the usual level has followed, step by step."""
    values, size = series.values, max(10, len(series) // 200)
    if len(values) < 5 * size:
        return None
    skipped = len(values) % size
    blocks = block_medians(values, size)
    best = int(blocks.argmin())
    level = float(np.median(blocks[max(best - 2, 0) : best + 3]))
    middle = skipped + best * size
    around = values[max(middle - NOISE_ROWS // 2, 0) : middle + NOISE_ROWS // 2]
    noise = float(np.quantile(np.abs(np.diff(around)), 0.75))
    rise = blocks[-2:].min() - level
    if not rise > max(3 * noise, abs(level) / 4, series.progress_to(level) / 10, series.least_rise):
        return None
    shows = level + min(rise / 10, max(abs(level) / 10, noise))
    start = skipped + size * (int(np.flatnonzero(blocks <= shows)[-1]) + 1)
    return Excursion(start, len(values), level, float(values[start:].max()), noise)


def _read(rise: Rise, ends_dead: bool) -> _Reading:
    if rise.is_slight:
        return _Reading("info", "If the data or the schedule changed here, that would explain it.")
    if ends_dead:
        return _Reading("error")
    if innocent := _innocent_reading(rise):
        return innocent
    if _is_being_lost(rise):
        return _Reading("error")
    if rise.had_learned or rise.had_settled or rise.jumps:
        return _Reading("warning", _UNSURE)
    is_mild = rise.times_the_start(rise.final) < (_FAR_WORSE if rise.is_unstable is False else 2)
    is_rate_suspect = rise.rate_change is not None and rise.is_climbing
    is_mild &= rise.times_the_start(float(rise.stages.max())) < _FAR_WORSE
    is_quiet = is_mild and not (rise.is_unstable or is_rate_suspect)
    return _Reading("info" if is_quiet else "warning", _NEVER_FELL)


def _innocent_reading(rise: Rise) -> _Reading | None:
    """For a shape that healthy runs are known to make."""
    worse, change = rise.times_the_start(rise.final), rise.rate_change
    keeps_progress = rise.lost < rise.progress / 2
    is_peak_modest = rise.times_the_start(rise.excursion.peak) < _FAR_WORSE
    if change and change.is_restart and keeps_progress and is_peak_modest:
        # A restart's cost is paid back as the rate decays, and some of it may not be yet.
        is_rate_steady = np.ptp(rise.series.curve["lr"][-len(rise.after) // 2 :]) == 0
        return _Reading("warning" if is_rate_steady else "info")
    if change and change.is_jump and not (change.is_restart or keeps_progress):
        return None
    if rise.is_outweighed_by_rare_batches:
        return _Reading("info", _RARE_BATCHES)
    reassurances = (rise.is_unstable is False, worse < _FAR_WORSE)
    if rise.jumps >= 2 and not (rise.is_unstable or change) and any(reassurances):
        severity: Severity = "info" if all(reassurances) else "warning"
        return _Reading(severity, _STAGES, covers_later_rises=True)
    if not rise.had_learned and rise.final < -rise.excursion.level:
        return _Reading("info", _NEVER_FELL)  # as a bonus for entropy fades
    has_exploded = rise.times_the_start(rise.excursion.peak) > _EXPLODED
    if rise.is_relearning and not has_exploded and worse < (_FAR_WORSE if rise.is_falling else 3):
        is_quiet = keeps_progress and is_peak_modest and rise.is_falling and not rise.is_unstable
        if rise.had_learned or rise.jumps:
            return _Reading("info" if is_quiet and not change else "warning", _RELEARNING)
    return None


def _is_being_lost(rise: Rise) -> bool:
    worse, level = rise.times_the_start(rise.final), rise.excursion.level
    if worse > _EXPLODED:
        return True
    if rise.is_receding and not rise.is_unstable:
        return False
    if not (rise.had_learned or (rise.had_settled and rise.is_unstable is not False)):
        if (rise.series.values[: rise.excursion.start + 1] > 3 * rise.final).sum() >= 2:
            return False  # it began with batches that were far worse than this
        # A policy's loss grows with its episodes, many times over, but its norm lags behind.
        return worse > _FAR_WORSE and (rise.is_unstable is not False or _has_overshot(rise))
    if rise.lost < max(abs(level) / 2, rise.progress / 4):
        return False
    if rise.is_unstable or _has_overshot(rise) or (worse > _FAR_WORSE and not rise.jumps):
        return True
    if rise.lost < rise.progress / 2:
        return False
    if worse > 2 and rise.is_running_away:
        return True
    if rise.rate_change:
        return rise.rate_change.is_jump or rise.is_climbing
    # With no norm to speak for the run, giving back most of what it had learned is enough.
    has_no_norm = rise.is_unstable is None
    return has_no_norm and (worse > 2 or (level > 0 and (rise.jumps > 0 or rise.is_climbing)))


def _has_overshot(rise: Rise) -> bool:
    """A harder task brings a new level, and an explosion goes far beyond where it ends."""
    peak = rise.excursion.peak
    if peak < 3 * rise.series.values[: rise.excursion.start].max():
        return False  # the run has had such batches before
    if (
        rise.after[2 * len(rise.after) // 3 :].max() - rise.excursion.level
        > rise.excursion.height / 5
    ):
        return False  # it still has them, as a policy does whose episodes have grown
    return rise.times_the_start(peak) > _FAR_WORSE and rise.excursion.height > 10 * rise.lost


def _describe(rise: Rise, reading: _Reading) -> Finding:
    curve, excursion, change = rise.series.curve, rise.excursion, rise.rate_change
    step = curve.step_at(excursion.start)
    sentences = [
        f"The loss rose from {excursion.level:.4g} and has not come back: it is now "
        f"{rise.final:.4g}."
    ]
    warned_at = None if rise.warning_row is None else curve.step_at(rise.warning_row)
    if warned_at is not None and reading.severity != "info":
        sentences.append(
            f"The gradient norm gave warning from step {warned_at}, "
            f"{counted(step - warned_at, 'step')} earlier."
        )
    if change:
        sentences.append(change.describe())
    if reading.severity == "error":
        sentences.append(_advice(rise, step if warned_at is None else warned_at))
    elif reading.explanation and not (change and (change.is_jump or change.is_restart)):
        sentences.append(reading.explanation)
    return found(
        "divergence",
        reading.severity,
        step,
        " ".join(sentences),
        level=excursion.level,
        peak=excursion.peak,
        final=rise.final,
        warning_step=warned_at,
        **(change.evidence() if change else {}),
    )


def _advice(rise: Rise, first_sign: int) -> str:
    if change := rise.rate_change:
        step = min(first_sign, change.step)
        return f"Go back to a checkpoint before step {step} and lower the learning rate."
    if rise.excursion.start < 10:
        return "So early, suspect unnormalised inputs, or too high a rate with no warm-up."
    go_back = f"Go back to a checkpoint before step {first_sign}"
    if rise.warning_row is not None or not rise.jumps:
        return f"{go_back}. Too high a learning rate is the usual cause of trouble that builds up."
    return f"{go_back}. {UNEXPLAINED}"


def summarize(finding: Finding) -> Summary:
    headline, advice = CHECK.summary(finding)
    evidence = finding.evidence
    if "column" in evidence:
        return Summary(headline.replace("the loss", repr(evidence["column"])), advice)
    if finding.severity == "error":
        headline = f"it diverged at step {finding.step} and has not recovered"
        advice = "Try a lower learning rate or check the data"
    if "lr_step" in evidence:
        advice = "Check the learning rate, which had been going up"
    elif finding.severity != "error" and (layers := evidence.get("layers")):
        advice = f"Look at {layers[0]}, which moved first"
    return Summary(headline, advice)
