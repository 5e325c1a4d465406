"""Finds where the loss leaves its usual level upwards, and whether it comes back."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pymonitor.diagnosis.curve import Curve, Flags, Floats

_LEVEL_ROWS = 20
NOISE_ROWS = 100
# Only a blow-up stands out before there is any measure of the noise.
_FIRST_ROWS = 10
# After this long at another level, a further rise is an event of its own.
_SETTLING_ROWS = 50
_MAX_EXCURSIONS = 2000
# The median and the upper quartile of the distance between two normal draws, in deviations.
_MEDIAN_GAP, _QUARTILE_GAP = 0.954, 1.627
# A loss under this share of its gradient's norm is a sum of terms that cancel, as a policy's is.
_CANCELLED = 1e-3
# With no norm to go by, the same for what rounding leaves of terms of about 1.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Series:
    """The rows that have a finite loss. `values` is that loss, or the loss for each token."""

    curve: Curve
    values: Floats

    @classmethod
    def of(cls, curve: Curve) -> "Series":
        finite = curve.take(np.isfinite(curve["loss"]))
        return cls(finite, finite["loss"].clip(-1e150, 1e150))

    def __len__(self) -> int:
        return len(self.values)

    def without(self, rows: Flags) -> "Series":
        return Series(self.curve.take(~rows), self.values[~rows])

    def progress_to(self, level: float) -> float:
        """How far the loss had come down, which gives a scale even where it is near zero."""
        return max(self.first_level - level, 0)

    @functools.cached_property
    def first_level(self) -> float:
        """A median, unless the run blew up within its first steps."""
        first = float(self.values[0])
        return min(float(np.median(self.values[:5])), first + abs(first))

    @functools.cached_property
    def least_rise(self) -> float:
        """A ratio means nothing for a loss that begins at zero, so its gradient gives the scale."""
        norms = self.curve["grad_norm"]
        norms = norms[np.isfinite(norms) & (norms > 0)][:NOISE_ROWS]
        start = float(np.abs(self.values[:2]).max())
        if not norms.size:
            return 1.0 if start < _ROUNDING else 0.0
        return float(np.quantile(norms, 0.75)) if start <= _CANCELLED * norms[:10].min() else 0.0

    @property
    def begins_midway(self) -> bool:
        """As after a resume, or in a window on a long run, whose progress lies before it."""
        steps = self.curve["step"][:11]
        return bool(steps[0] > 2 * (steps[-1] - steps[0]))

    @functools.cached_property
    def middle_level(self) -> float:
        return float(np.median(self.values))

    @functools.cached_property
    def highest_rates(self) -> Floats:
        """For each row, the highest learning rate so far."""
        return np.fmax.accumulate(self.curve["lr"])


class Excursion(NamedTuple):
    start: int
    end: int  # the first row that is back, or the length of the series
    level: float
    peak: float
    noise: float

    @property
    def height(self) -> float:
        return self.peak - self.level


def find_excursions(series: Series) -> list[Excursion]:
    """In order. One that lasts can hold others."""
    values = series.values
    if len(values) < 2:
        return []
    (levels,) = _trailing(values, _LEVEL_ROWS, 5, (0.5,))
    gaps = np.abs(np.diff(values, prepend=values[1]))
    typical, wide = _trailing(gaps, NOISE_ROWS, 25, (0.5, 0.75))
    margins = np.maximum(8 * wide / _QUARTILE_GAP, 0.1 * np.abs(levels))
    margins[:_FIRST_ROWS] = 2 * np.abs(levels[:_FIRST_ROWS])
    typical[:_FIRST_ROWS] = 0
    candidates = np.flatnonzero(
        (values > levels + np.maximum(margins, series.least_rise)) & (margins > 0)
    )

    excursions: list[Excursion] = []
    index = free_from = 0
    while index < len(candidates):
        row = int(candidates[index])
        excursions.append(_follow(values, row, free_from, levels[row], typical[row] / _MEDIAN_GAP))
        free_from = min(excursions[-1].end, row + _SETTLING_ROWS)
        index = int(candidates.searchsorted(free_from))
        if len(excursions) > 10 * _MAX_EXCURSIONS:
            excursions = _largest(excursions)
    return _largest(excursions)


def block_medians(values: Floats, size: int) -> Floats:
    """Rows that do not fill a block are left out at the start, since the end matters more."""
    medians: Floats = np.median(values[len(values) % size :].reshape(-1, size), axis=1)
    return medians


def _follow(values: Floats, row: int, earliest: int, level: float, noise: float) -> Excursion:
    back = level + max(3 * noise, 0.1 * abs(level))
    end, reach = row + 1, 8
    while end < len(values):
        if (is_back := values[end : end + reach] <= back).any():
            end += int(is_back.argmax())
            break
        end, reach = min(end + reach, len(values)), reach * 4
    peak = float(values[row:end].max())
    # The onset is where the rise first shows, which can be either side of where it was noticed.
    shows = max(back, level + min(0.1 * (peak - level), 0.25 * abs(level)))
    start = row + int((values[row:end] > shows).argmax())
    while start > max(earliest, 1) and values[start - 1] > shows:
        start -= 1
    return Excursion(start, end, float(level), peak, float(noise))


def _largest(excursions: list[Excursion]) -> list[Excursion]:
    by_size = sorted(excursions, key=lambda excursion: excursion.height, reverse=True)
    return sorted(by_size[:_MAX_EXCURSIONS])


def _trailing(values: Floats, window: int, stride: int, shares: tuple[float, ...]) -> Floats:
    """For each row, quantiles of the rows before it, brought up to date every `stride` rows."""
    result = np.empty((len(shares), len(values)))
    result[:, 0] = values[0]
    for row in range(1, min(window, len(values))):
        result[:, row] = np.sort(values[:row])[[int(share * (row - 0.5)) for share in shares]]
    if len(values) > window:
        windows = np.sort(sliding_window_view(values[:-1], window)[::stride], axis=1)
        picked = windows[:, [int(share * (window - 0.5)) for share in shares]].T
        result[:, window:] = picked.repeat(stride, axis=1)[:, : len(values) - window]
    return result
