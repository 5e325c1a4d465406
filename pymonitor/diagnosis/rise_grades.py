"""Tells the rises that last from the spikes, and grades each rise.

Healthy losses rise too, so a rise is an error only with a sign that the run is being lost. See
Note [One judge of divergence] for the part that the rewind's rule has in this.
"""

from typing import Literal, NamedTuple

import numpy as np

from pymonitor.diagnosis import guessing
from pymonitor.diagnosis.excursions import Excursion
from pymonitor.diagnosis.losses import (
    NOISE_ROWS,
    Losses,
    block_medians,
    gaps_between,
    upper_quartile,
)
from pymonitor.diagnosis.rise import (
    EXPLODED,
    SLIGHT_OF_LEVEL,
    SLIGHT_OF_PROGRESS,
    WELL_ABOVE_THE_START,
    Rise,
)
from pymonitor.records import SEVERITIES, Severity

# A shorter rise at the end of a log may yet turn out to be a spike. In a short log, a third of it
# will do, but not the few rows that noise alone can raise.
_LASTING_ROWS, _FEWEST_LASTING_ROWS = 20, 5
# Nor need it last if the loss is this many times its level high, and has doubled since it rose.
_EXPLODING_HEIGHT = 10
# A run that came back this often from a rise of half the height and a third of the length will
# probably do so again, as with restarts.
_PRECEDENTS = 2

# A slow rise is looked for in this many medians, each of at least so many rows. The level is that
# of a few of them, around the lowest.
_BLOCKS, _BLOCK_ROWS, _LEVEL_BLOCKS = 200, 10, 5
# It must be this many times one row's noise, and shows from this share of itself or of the level.
_ABOVE_NOISE, _SHOWS = 3, 1 / 10

# In multiples of the untrained model's loss. A GAN's or a policy's loss can reach the first, and
# a much harder task's the second.
_WORSE, _FAR_WORSE = 2, 10
# An overshoot is this many times any earlier loss, and this many times what it leaves behind.
_BEYOND_EARLIER, _BEYOND_WHAT_IS_LOST = 3, 10
# It is over if the last third has no batch with this share of its height.
_STILL_HIGH = 1 / 5

Shape = Literal[
    "no_measure",
    "slight",
    "larger_targets",
    "blew_up",
    "unsure",
    "never_fell",
    "stages",
    "rare_batches",
    "relearning",
]


class Grade(NamedTuple):
    severity: Severity
    shape: Shape | None = None  # why it is no error


class RisesAndSpikes(NamedTuple):
    rises: list[tuple[Rise, Grade]]  # each graver than the one before
    spikes: list[Excursion]  # none that come after the run was lost


def sort_out(losses: Losses, excursions: list[Excursion], ends_dead: bool) -> RisesAndSpikes:
    rises, spikes = result = RisesAndSpikes([], [])
    is_curriculum = False
    for excursion in excursions:
        if not _is_for_good(losses, excursion, spikes, ends_dead):
            spikes.append(excursion)
        elif not is_curriculum:
            grade = _grade(rise := Rise(losses, excursion), ends_dead)
            if _is_graver(grade, rises):
                rises.append((rise, grade))
            if grade.severity == "error":
                return result
            is_curriculum = grade.shape == "stages"
    if not is_curriculum and (slow := _slow_rise(losses)) and not _has_precedent(slow, spikes):
        grade = _grade(rise := Rise(losses, slow), ends_dead)
        if _is_graver(grade, rises) and all(earlier.step < rise.step for earlier, _ in rises):
            rises.append((rise, grade))
    return result


def _is_graver(grade: Grade, rises: list[tuple[Rise, Grade]]) -> bool:
    """Each rise lasts to the end, so a later one is part of the earlier, and news only if worse."""
    return all(SEVERITIES.index(grade.severity) > SEVERITIES.index(g.severity) for _, g in rises)


def _is_for_good(
    losses: Losses, excursion: Excursion, spikes: list[Excursion], ends_dead: bool
) -> bool:
    if excursion.end < len(losses):
        return False
    first, last = losses.values[[excursion.start, -1]] - excursion.level
    is_exploding = last > max(_EXPLODING_HEIGHT * abs(excursion.level), 2 * first)
    is_lasting = excursion.rows >= min(_LASTING_ROWS, max(len(losses) / 3, _FEWEST_LASTING_ROWS))
    return ends_dead or ((is_lasting or is_exploding) and not _has_precedent(excursion, spikes))


def _has_precedent(rise: Excursion, spikes: list[Excursion]) -> bool:
    alike = (
        spike.end <= rise.start and spike.height > rise.height / 2 and spike.rows > rise.rows / 3
        for spike in spikes
    )
    return sum(alike) >= _PRECEDENTS


def _slow_rise(losses: Losses) -> Excursion | None:
    """One that the usual level has followed, step by step."""
    values, size = losses.values, max(_BLOCK_ROWS, len(losses) // _BLOCKS)
    if len(values) < _LEVEL_BLOCKS * size:
        return None
    skipped, blocks = len(values) % size, block_medians(values, size)
    best, reach = int(blocks.argmin()), _LEVEL_BLOCKS // 2
    level = float(np.median(blocks[max(best - reach, 0) : best + reach + 1]))
    middle = skipped + best * size
    around = values[max(middle - NOISE_ROWS // 2, 0) : middle + NOISE_ROWS // 2]
    noise = upper_quartile(gaps_between(around))
    rise = blocks[-2:].min() - level
    slight = max(SLIGHT_OF_LEVEL * abs(level), SLIGHT_OF_PROGRESS * losses.progress_to(level))
    if not rise > max(_ABOVE_NOISE * noise, slight, losses.least_rise):
        return None
    shows = level + min(_SHOWS * rise, max(_SHOWS * abs(level), noise))
    start = skipped + size * (int(np.flatnonzero(blocks <= shows)[-1]) + 1)
    return Excursion(start, len(values), level, float(values[start:].max()), noise)


def _grade(rise: Rise, ends_dead: bool) -> Grade:
    if ends_dead and not rise.is_slight:
        return Grade("error")
    if not (rise.losses.shows_progress or rise.is_violent):
        return Grade("info", "no_measure")
    if rise.is_from_lucky_start:
        return Grade("info", "slight")
    grade = _grade_by_shape(rise)
    # A pretrained model has a low loss to lose, though the log shows no fall.
    if grade.severity == "info" and rise.first_updates and not rise.is_slight:
        return Grade("warning", "blew_up")
    return grade


def _grade_by_shape(rise: Rise) -> Grade:
    alarm, change = rise.excursion.alarm, rise.rate_change
    if not change and guessing.has_task_grown(rise.losses.curve, rise.step):
        return Grade("info", "stages" if rise.jumps > 1 else "larger_targets")
    if innocent := _innocent_grade(rise):
        # However it has ended, the weights have been through a blow-up.
        blew_up = alarm and rise.times_the_start(rise.excursion.peak) > _FAR_WORSE
        if innocent.severity == "info" and blew_up and not rise.may_be_new_task:
            return Grade("warning", "blew_up")
        return innocent
    if _is_being_lost(rise):
        return Grade("error")
    if rise.had_learned or rise.had_settled or (alarm and (change or rise.jumps)):
        return Grade("warning", "unsure")
    limit = _FAR_WORSE if rise.is_unstable is False else _WORSE
    highest = float(rise.stages.max())
    is_mild = (
        rise.times_the_start(rise.final) < limit and rise.times_the_start(highest) < _FAR_WORSE
    )
    return Grade("info" if is_mild and not rise.is_unstable else "warning", "never_fell")


def _innocent_grade(rise: Rise) -> Grade | None:
    """For a shape that healthy runs are known to make."""
    if rise.is_slight:
        return Grade("info", "slight")
    worse, change = rise.times_the_start(rise.final), rise.rate_change
    keeps_progress = rise.lost < rise.progress / 2
    peak = rise.times_the_start(rise.excursion.peak)
    if change and change.is_restart and keeps_progress and peak < _FAR_WORSE:
        # A restart's cost is paid back as the rate decays, and some of it may not be yet.
        is_rate_steady = np.ptp(rise.losses.curve["lr"][-len(rise.after) // 2 :]) == 0
        return Grade("warning" if is_rate_steady else "info")
    if change and change.is_jump:
        return None
    if rise.is_outweighed_by_rare_batches and not rise.excursion.alarm:
        return Grade("info", "rare_batches")
    reassurances = (rise.is_unstable is False, worse < _FAR_WORSE)
    if rise.jumps > 1 and not (rise.is_unstable or change) and any(reassurances):
        return Grade("info" if all(reassurances) else "warning", "stages")
    is_bounded = worse < (_FAR_WORSE if rise.is_falling else WELL_ABOVE_THE_START)
    has_regained = rise.is_relearning and is_bounded and peak <= EXPLODED
    if rise.had_learned and (has_regained or rise.is_wearing_off):
        is_mild = (
            keeps_progress
            and peak < _FAR_WORSE
            and rise.is_falling
            and not (change or rise.excursion.alarm)
        )
        is_quiet = has_regained and (is_mild or rise.may_be_new_task)
        return Grade("info" if is_quiet else "warning", "relearning")
    return None


def _is_being_lost(rise: Rise) -> bool:
    worse, level = rise.times_the_start(rise.final), rise.excursion.level
    if not rise.had_learned and rise.losses.values[: rise.excursion.start].max() > rise.final:
        return False  # the run has had such batches from the start
    if worse > EXPLODED:
        return True
    if rise.is_receding and not rise.is_unstable:
        return False
    if not (rise.had_learned or rise.had_settled):
        # A policy's loss grows with its episodes, many times over, but its norm lags behind.
        return worse > _FAR_WORSE and (rise.is_unstable is not False or _has_overshot(rise))
    if rise.is_unstable or _has_overshot(rise):
        return True
    if rise.lost < rise.progress / 2:
        return False
    if rise.is_running_away:
        return True
    if rise.rate_change:
        return rise.rate_change.is_jump or rise.excursion.alarm is not None
    # With no norm to speak for the run, giving back most of what it had learned is enough.
    has_no_norm = rise.is_unstable is None
    return has_no_norm and level > 0 and (rise.jumps > 0 or rise.is_climbing)


def _has_overshot(rise: Rise) -> bool:
    """A harder task brings a new level, and an explosion goes far beyond where it ends."""
    start, _, level, peak, *_ = excursion = rise.excursion
    if peak < _BEYOND_EARLIER * rise.losses.values[:start].max():
        return False  # the run has had such batches before
    if rise.after[2 * len(rise.after) // 3 :].max() - level > _STILL_HIGH * excursion.height:
        return False  # it still has them, as a policy does whose episodes have grown
    is_far_beyond = excursion.height > _BEYOND_WHAT_IS_LOST * rise.lost
    return rise.times_the_start(peak) > _FAR_WORSE and is_far_beyond
