"""The shape of a rise that lasts, which tells a lost run from one whose task has changed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pymonitor.diagnosis import rate_change
from pymonitor.diagnosis.curve import Floats, runs_of
from pymonitor.diagnosis.excursions import LEVEL_ROWS, SETTLING_ROWS, Excursion
from pymonitor.diagnosis.losses import FIRST_ROWS, NOISE_ROWS, Losses, block_medians
from pymonitor.diagnosis.rate_change import FirstUpdates

# In multiples of the untrained model's loss. No harder task is expected to be as bad as this.
WELL_ABOVE_THE_START = 3
# Nothing healthy stays as bad as this.
EXPLODED = 1000
# An opponent seldom drives a loss as high as this, at which the rewind's rule sees an explosion.
_VAST = 100

# A rise is slight if it is under this share of the level, or this share of the progress.
SLIGHT_OF_LEVEL, SLIGHT_OF_PROGRESS = 1 / 4, 1 / 10
# An early rise is only noise if this share of the later batches show under that share of it.
_LUCKY_SHARE, _AS_LOW = 1 / 10, 1 / 3
# A fall by less than this share of the first loss is no sign of learning.
_LEAST_FALL = 1 / 10
# A GAN's or a policy's first dip is over within this many steps, or this many epochs.
_LASTING_STEPS, _LASTING_EPOCHS = 200, 4
# A fall to under this share of the first loss is learning, however soon the loss rises again.
_DEEP_FALL = 1 / 3
# A loss is steady if its noise is under this share of its level, and it takes these rows to tell.
_STEADY_NOISE, _STEADY_ROWS = 1 / 5, 50

# A rise is read from the medians of a few stages, each so long that no wild batch decides it.
_MIN_STAGES, _MAX_STAGES, _STAGE_ROWS = 3, 8, 5
# As shares of all that was lost: a further climb in the later half, a fall in it, and the change
# over the last stage that is as good as none.
_CLIMBS, _FALLS, _STALLS = 1 / 5, 1 / 10, 1 / 20

# No learning cuts a rise by this factor from one median of so few rows to the next.
_CLIFF, _FEW_ROWS = 5, 3

# Jumps are looked for between this many medians, each of at least so many rows.
_BLOCKS, _BLOCK_ROWS = 40, 3
# A jump is this many times the usual change between them, and this share of the whole rise.
_STEEP, _LEAST_JUMP = 4, 1 / 20
# The rise is made of jumps if they bring this share of it. One counts if it keeps the second.
_MOSTLY_JUMPS, _KEPT_JUMP = 0.7, 1 / 10

# Rare batches are measured against medians of this many rows, and need a few of those to show.
_TYPICAL_ROWS, _MIN_TAIL = 10, 30
# A rare batch is this many times as bad as a typical one.
_RARE = 3
# A gradual rise may have begun this many rows after it seemed to.
_ONSET_SLACK = 10

# The usual gradient norm is that of so many rows before the rise.
_USUAL_ROWS = 200
# A norm of this many times its lower quartile is high. It gives warning if it is high on this many
# rows, with none of them further apart than that.
_HIGH_NORM, _WARNING_ROWS = 4, 3
# A norm surges if it grows by this factor, and this many times as much as the loss does.
_SURGE, _OUTRUNS = 10, 3
_TINY = 1e-300  # so that a loss of exactly 0 divides nothing by zero


@dataclass(frozen=True)
class Rise:
    losses: Losses
    excursion: Excursion

    @property
    def step(self) -> int:
        return self.losses.curve.step_at(self.excursion.start)

    @property
    def after(self) -> Floats:
        return self.losses.values[self.excursion.start :]

    @cached_property
    def stages(self) -> Floats:
        return _stage_medians(self.after)

    @property
    def final(self) -> float:
        return float(self.stages[-1])

    @property
    def lost(self) -> float:
        return self.final - self.excursion.level

    @property
    def progress(self) -> float:
        return self.losses.progress_to(self.excursion.level)

    @property
    def is_slight(self) -> bool:
        level = self.excursion.level
        from_the_start = abs(self.losses.first_level - level)
        return self.lost < max(SLIGHT_OF_LEVEL * abs(level), SLIGHT_OF_PROGRESS * from_the_start)

    @property
    def is_from_lucky_start(self) -> bool:
        """The level is that of a few batches, and later ones are often about as low."""
        low = np.quantile(self.after[len(self.after) // 2 :], _LUCKY_SHARE) - self.excursion.level
        is_early = self.excursion.start < LEVEL_ROWS <= 2 * len(self.after)
        return bool(is_early and low < _AS_LOW * self.lost and not self.is_violent)

    def times_the_start(self, loss: float) -> float:
        """How many times worse than the untrained model. It is 1 for a loss that is as bad."""
        first, level = self.losses.first_level, self.excursion.level
        return 1 + (loss - first) / max(abs(first), abs(level), self.losses.least_rise, _TINY)

    @property
    def begins_late(self) -> bool:
        curve, start = self.losses.curve, self.excursion.start
        is_by_epoch = curve["epoch"][start] == curve["step"][start]
        return self.step - curve.step_at(0) > (_LASTING_EPOCHS if is_by_epoch else _LASTING_STEPS)

    @property
    def had_learned(self) -> bool:
        """A GAN's or a policy's loss may dip at first, but has no lasting fall to give back."""
        least = max(_LEAST_FALL * abs(self.losses.first_level), self.excursion.noise)
        is_deep = 0 <= self.excursion.level < _DEEP_FALL * self.losses.first_level
        return self.progress > least and (self.jumps > 0 or is_deep or self.begins_late)

    @property
    def had_settled(self) -> bool:
        """A loss that has long been steady has something to lose, though the log shows no fall."""
        is_long = self.begins_late and self.excursion.start > _STEADY_ROWS
        is_steady = self.excursion.noise < _STEADY_NOISE * self.excursion.level
        return is_steady and (is_long or self.losses.begins_midway)

    @property
    def is_violent(self) -> bool:
        """Neither an opponent nor a reward would explain it."""
        return self._has_violent_alarm or self.times_the_start(self.final) > _VAST

    @property
    def rewind_step(self) -> int | None:
        """The rewind leaves a milder rise alone if another model may have caused it."""
        alarm = self.excursion.alarm
        acts = self._has_violent_alarm or not self.losses.has_opponent
        return alarm.step if alarm and acts else None

    @property
    def _has_violent_alarm(self) -> bool:
        alarm, change = self.excursion.alarm, self.rate_change
        return bool(alarm and (alarm.is_explosion or (change and change.is_jump)))

    @property
    def is_climbing(self) -> bool:
        return bool(self.final - self.stages[len(self.stages) // 2] > _CLIMBS * self.lost)

    @property
    def is_running_away(self) -> bool:
        """It doubles and doubles again, at least as fast. A task that gets harder does not."""
        first, middle, last = self.stages[[0, (len(self.stages) - 1) // 2, -1]]
        return bool(first > 0 and middle > 2 * first and last / middle >= middle / first)

    @property
    def is_falling(self) -> bool:
        """A loss that levels off at several times the untrained model's is not on its way back."""
        has_stalled = self.stages[-2:][0] - self.final < _STALLS * self.lost
        if has_stalled and self.times_the_start(self.final) > WELL_ABOVE_THE_START:
            return False
        return bool(self.stages[len(self.stages) // 2] - self.final > _FALLS * self.lost)

    @property
    def is_relearning(self) -> bool:
        """Most of the jump is regained, and the loss is at its best since."""
        is_at_best = self.final < min(self.stages[0], self.stages.min() + _FALLS * self.lost)
        return bool(is_at_best and self.lost < self.excursion.height / 2)

    @cached_property
    def is_wearing_off(self) -> bool:
        """It came at once, not from the rate, and shrinks bit by bit, as a new task's loss does.

        Corrupt batches end as suddenly as they began, and leave damaged weights behind.
        """
        if self.rate_change or len(self.after) < FIRST_ROWS:
            return False
        # With no calm norm to speak for it, it must still be on its way down.
        if self.is_unstable is not False and not self.is_falling:
            return False
        medians = np.median(sliding_window_view(self.after, _FEW_ROWS), axis=1)
        heights = medians - self.excursion.level
        top = heights.max()
        earlier = np.append(self.excursion.height, heights[:-_FEW_ROWS])
        later = np.append(top, heights[_FEW_ROWS:])
        matters = earlier > min(top / _CLIFF, _CLIFF * self.losses.scale)
        if (matters & (earlier > _CLIFF * later)).any():
            return False
        return bool(min(heights[:_FEW_ROWS].max(), top - self.lost) > top / 2)

    @property
    def may_be_new_task(self) -> bool:
        """A shard of bad data makes a second jump as it ends, and a new task makes only one."""
        if len(self.after) < SETTLING_ROWS or not (self.is_wearing_off and self.is_relearning):
            return False
        heights = _stage_medians(self.after[:NOISE_ROWS]) - self.excursion.level
        jumps_again = (np.diff(heights) > heights[0] / _CLIFF).any()
        is_calm = self.is_unstable is False and self.times_the_start(self.excursion.peak) < EXPLODED
        return is_calm and not jumps_again

    @property
    def is_receding(self) -> bool:
        """It is recent and on its way down, so that it may yet turn out to be a spike."""
        return len(self.after) < NOISE_ROWS and self.is_falling

    @cached_property
    def jumps(self) -> int:
        """How many sudden steps up make the rise, or 0 if it is mostly gradual."""
        size, around = max(len(self.after) // _BLOCKS, _BLOCK_ROWS), 3
        values = self.losses.values[max(self.excursion.start - around * size, 0) :]
        blocks = block_medians(values, size)
        if len(blocks) <= around:
            return 0
        blocks = np.log(blocks) if blocks.min() > 0 else blocks
        changes, whole = np.diff(blocks), blocks[-1] - blocks[0]
        edges = runs_of(changes > max(_STEEP * np.median(np.abs(changes)), _LEAST_JUMP * whole))
        # A step that falls inside a block shows on both sides of it.
        firsts, lasts = edges[edges[:, 1] - edges[:, 0] <= 2].T
        heights = blocks[lasts] - blocks[firsts]
        if not heights.size or heights.sum() < _MOSTLY_JUMPS * whole:
            return 0
        # What the next blocks take back was a spike.
        kept = blocks[np.minimum(lasts + around, len(blocks) - 1)] - blocks[firsts]
        return max(int((kept > np.maximum(heights / 2, _KEPT_JUMP * whole)).sum()), 1)

    @property
    def is_outweighed_by_rare_batches(self) -> bool:
        """To fit rare large targets, a model must do worse on the batches that have none."""
        tail = self.after[len(self.after) // 3 :]
        worst_before = self.losses.values[: self.excursion.start + 1].max()
        if len(tail) < _MIN_TAIL or worst_before < _RARE * self.final:
            return False
        typical = block_medians(tail, _TYPICAL_ROWS).repeat(_TYPICAL_ROWS)
        excess = tail[len(tail) % _TYPICAL_ROWS :] - typical
        return bool(excess.mean() > self.lost / 2 and (excess > _RARE * self.lost).sum() > 1)

    @cached_property
    def rate_change(self) -> rate_change.RateChange | None:
        slack = 0 if self.jumps else _ONSET_SLACK
        return rate_change.before(self.losses, self.excursion.start, slack)

    @cached_property
    def first_updates(self) -> FirstUpdates | None:
        return rate_change.too_high_at_first(self.losses, self.excursion.start)

    @cached_property
    def warning_row(self) -> int | None:
        """From which the norm was high until the loss rose."""
        start = self.excursion.start
        first = min(max(start - _USUAL_ROWS, 0), start // 2)
        norms = self.losses.curve["grad_norm"][first:start]
        if (finite := norms[np.isfinite(norms)]).size < FIRST_ROWS:
            return None
        high = np.flatnonzero(norms > _HIGH_NORM * np.quantile(finite, 0.25))
        gaps = np.diff(high, prepend=-np.inf, append=len(norms))
        last_break = np.flatnonzero(gaps > _WARNING_ROWS)[-1]
        if len(high) - last_break < _WARNING_ROWS or high[last_break] == 0:
            return None
        return first + int(high[last_break])

    @cached_property
    def is_unstable(self) -> bool | None:
        """Whether the norm surged far more than the loss, or `None` if the log has no norms.

        A harder task raises the norm too, but by a like factor.
        """
        norms, start = self.losses.curve["grad_norm"], self.excursion.start
        onset = start if self.warning_row is None else self.warning_row
        earlier, later = (part[np.isfinite(part)] for part in (norms[:onset], norms[start:]))
        if not (earlier.size and later.size):
            return None
        # Near a minimum the norm is next to nothing, and any change at all multiplies it.
        usual = max(np.median(earlier[-_USUAL_ROWS:]), np.median(earlier[:FIRST_ROWS]) / _SURGE)
        values = self.losses.values
        level = np.median(values[max(onset - LEVEL_ROWS, 0) : onset])
        scale = max(abs(level), self.excursion.noise, _TINY)
        loss_growth = 1 + (self.stages.max() - level) / scale
        return bool(_stage_medians(later).max() > usual * max(_SURGE, _OUTRUNS * loss_growth))


def _stage_medians(values: Floats) -> Floats:
    count = min(max(len(values) // _STAGE_ROWS, _MIN_STAGES), _MAX_STAGES, len(values))
    return np.array([np.median(part) for part in np.array_split(values, count)])
