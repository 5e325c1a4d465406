"""What is usual in each array of a batch, and so which rows could have spoiled a step."""

from collections import defaultdict

import numpy as np

from pymonitor.checks.batch.helpers.arrays import BatchArray

# Times the usual magnitude. Integers are mostly ids, or marks such as the -100 that a loss ignores.
_EXTREME, _EXTREME_INTEGER = 30, 1000
# Below this, a finite input cannot be said to have overflowed anything.
_OVERFLOWING = 1e4
# Times the largest magnitude that a good step has had.
_BEYOND_LARGEST = 2
# A batch's typical row is high among its rows, since sparse data has many that are zero.
_TYPICAL_QUANTILE = 0.8
# With fewer rows, a corrupt one would move their median.
_MIN_ROWS = 4


class UsualValues:
    def __init__(self) -> None:
        self._typical: dict[str, list[float]] = defaultdict(list)
        self._largest: dict[str, float] = {}
        self.may_be_nonfinite: set[str] = set()  # missing labels, padding or masks

    def learn(self, array: BatchArray) -> None:
        """From a step that went well."""
        peaks = array.peaks()
        if (finite := np.sort(peaks[np.isfinite(peaks)])).size < peaks.size:
            self.may_be_nonfinite.add(array.name)
        if finite.size:
            self._typical[array.name].append(finite[int(_TYPICAL_QUANTILE * len(finite))])
            self._largest[array.name] = max(finite[-1], self._largest.get(array.name, 0))

    def find_corrupt(self, array: BatchArray, made_nonfinite: bool) -> dict[int, float]:
        """The position and the magnitude of each row that could have caused such a step."""
        peaks, typical = array.peaks(), self._typical.get(array.name)
        is_finite = np.isfinite(peaks)
        references = [np.median(typical)] if typical else []
        if is_finite.sum() >= _MIN_ROWS:
            references.append(np.median(peaks[is_finite]))
        factor = _EXTREME_INTEGER if array.is_integer else _EXTREME
        limit = factor * max(references, default=0) or np.inf
        limit = max(limit, _BEYOND_LARGEST * self._largest.get(array.name, 0))
        if made_nonfinite:
            limit = max(limit, _OVERFLOWING)
        is_corrupt = is_finite & (peaks > limit)
        if made_nonfinite and array.name not in self.may_be_nonfinite:
            is_corrupt |= ~is_finite
        return {int(row): float(peaks[row]) for row in np.flatnonzero(is_corrupt)}
