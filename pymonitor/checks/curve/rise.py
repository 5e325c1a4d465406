"""The shape of a rise that lasts, which tells a lost run from one whose task has changed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymonitor.checks.curve import rate_change
from pymonitor.checks.curve.excursions import Excursion, Series, block_medians
from pymonitor.diagnosis.curve import Floats

_USUAL_ROWS = 200
_RECENT_ROWS = 100
_SURGE = 10


@dataclass(frozen=True)
class Rise:
    series: Series
    excursion: Excursion

    @property
    def after(self) -> Floats:
        return self.series.values[self.excursion.start :]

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
        return self.series.progress_to(self.excursion.level)

    @property
    def is_slight(self) -> bool:
        level = self.excursion.level
        # A loss that can be negative, such as a reward, swings widely and has no telling zero.
        share = 1 / 3 if level < 0 else 1 / 10
        return self.lost < max(abs(level) / 4, share * abs(self.series.first_level - level))

    def times_the_start(self, loss: float) -> float:
        """How many times worse than the untrained model. It is 1 for a loss that is as bad."""
        first, level = self.series.first_level, self.excursion.level
        scale = max(
            abs(first),
            abs(level),
            self.progress,
            self.excursion.noise,
            self.series.least_rise,
            1e-300,
        )
        return 1 + (loss - max(first, level)) / scale

    @property
    def had_learned(self) -> bool:
        """A GAN's or a policy's loss may dip at first, but has no lasting fall to give back."""
        has_fallen = self.progress > max(abs(self.series.first_level) / 10, self.excursion.noise)
        return has_fallen and (self.jumps > 0 or self.excursion.start > len(self.series) / 5)

    @property
    def had_settled(self) -> bool:
        """A loss that has long been steady has something to lose, though the log shows no fall."""
        start, level = self.excursion.start, self.excursion.level
        is_long = self.series.begins_midway or start > max(len(self.series) / 5, 50)
        return is_long and self.excursion.noise < level / 5

    @property
    def is_climbing(self) -> bool:
        late = self.stages[len(self.stages) // 2 :]
        return bool(self.final - late[0] > self.lost / 5 and self.final >= late[-3:].mean())

    @property
    def is_running_away(self) -> bool:
        """It doubles and doubles again, at least as fast. A task that gets harder does not."""
        first, middle, last = self.stages[[0, (len(self.stages) - 1) // 2, -1]]
        return bool(first > 0 and middle > 2 * first and last / middle >= middle / first)

    @property
    def is_falling(self) -> bool:
        """A loss that levels off at several times the untrained model's is not on its way back."""
        has_stalled = self.stages[-2:][0] - self.final < self.lost / 20
        if has_stalled and self.times_the_start(self.final) > 3:
            return False
        return bool(self.stages[len(self.stages) // 2] - self.final > self.lost / 10)

    @property
    def is_relearning(self) -> bool:
        """Most of the jump is regained, and the loss is at its best since."""
        is_at_best = self.final < min(self.stages[0], self.stages.min() + self.lost / 10)
        return bool(is_at_best and self.lost < self.excursion.height / 2)

    @property
    def is_receding(self) -> bool:
        """It is recent and on its way down, so that it may yet turn out to be a spike."""
        is_recent = len(self.after) < _RECENT_ROWS
        return is_recent and self.is_falling and self.lost < self.excursion.height / 2

    @cached_property
    def jumps(self) -> int:
        """How many sudden steps up make the rise, or 0 if it is mostly gradual."""
        size = max(len(self.after) // 40, 3)
        values = self.series.values[max(self.excursion.start - 3 * size, 0) :]
        blocks = block_medians(values, size)
        if len(blocks) < 4:
            return 0
        blocks = np.log(blocks) if blocks.min() > 0 else blocks
        changes, whole = np.diff(blocks), blocks[-1] - blocks[0]
        is_steep = changes > max(4 * np.median(np.abs(changes)), whole / 20)
        edges = np.flatnonzero(np.diff(is_steep, prepend=False, append=False)).reshape(-1, 2)
        # A step that falls inside a block shows on both sides of it.
        firsts, lasts = edges[edges[:, 1] - edges[:, 0] <= 2].T
        heights = blocks[lasts] - blocks[firsts]
        if not heights.size or heights.sum() < 0.7 * whole:
            return 0
        # What the next blocks take back was a spike.
        kept = blocks[np.minimum(lasts + 3, len(blocks) - 1)] - blocks[firsts]
        return max(int((kept > np.maximum(heights / 2, whole / 10)).sum()), 1)

    @property
    def is_outweighed_by_rare_batches(self) -> bool:
        """To fit rare large targets, a model must do worse on the batches that have none."""
        tail = self.after[len(self.after) // 3 :]
        if len(tail) < 30 or self.series.values[: self.excursion.start + 1].max() < 3 * self.final:
            return False
        excess = tail[len(tail) % 10 :] - block_medians(tail, 10).repeat(10)
        return bool(excess.mean() > self.lost / 2 and (excess > 3 * self.lost).sum() >= 2)

    @cached_property
    def rate_change(self) -> rate_change.RateChange | None:
        slack = 0 if self.jumps else max(10, len(self.series) // 100)
        return rate_change.before(self.series, self.excursion.start, slack)

    @cached_property
    def warning_row(self) -> int | None:
        """From which the norm was high, with gaps of two rows at most, until the loss rose."""
        start = self.excursion.start
        first = min(max(start - _USUAL_ROWS, 0), start // 2)
        norms = self.series.curve["grad_norm"][first:start]
        if (finite := norms[np.isfinite(norms)]).size < 10:
            return None
        high = np.flatnonzero(norms > 4 * np.quantile(finite, 0.25))
        breaks = np.flatnonzero(np.diff(high, prepend=-10, append=len(norms)) > 3)
        if len(high) - breaks[-1] < 3 or high[breaks[-1]] == 0:
            return None
        return first + int(high[breaks[-1]])

    @cached_property
    def is_unstable(self) -> bool | None:
        """Whether the norm surged ahead of the loss, or `None` if the log has no norms.

        A harder task raises the norm too, but no sooner than the loss, and by a like factor.
        """
        norms, start = self.series.curve["grad_norm"], self.excursion.start
        onset = start if self.warning_row is None else self.warning_row
        earlier, later = (part[np.isfinite(part)] for part in (norms[:onset], norms[start:]))
        if not (earlier.size and later.size):
            return None
        # Near a minimum the norm is next to nothing, and any change at all multiplies it.
        usual = max(np.median(earlier[-_USUAL_ROWS:]), np.median(earlier[:10]) / _SURGE)
        losses = self.series.values
        level = np.median(losses[max(onset - 20, 0) : onset])
        scale = max(abs(level), self.excursion.noise, 1e-300)

        def outruns(norm: float, loss: float) -> bool:
            return bool(norm > usual * max(_SURGE, 3 * (1 + (loss - level) / scale)))

        ahead = slice(onset, start)
        if onset < start and outruns(np.nanmedian(norms[ahead]), np.median(losses[ahead])):
            return True
        return outruns(_stage_medians(later).max(), self.stages.max())


def _stage_medians(values: Floats) -> Floats:
    """Up to eight, of enough rows that one wild batch does not decide a median."""
    count = min(max(len(values) // 5, 3), 8, len(values))
    return np.array([np.median(part) for part in np.array_split(values, count)])
