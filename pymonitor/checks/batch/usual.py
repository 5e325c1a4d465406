"""What is usual in each array of a batch, and so which rows could have spoiled a step."""

from collections import defaultdict

import numpy as np

from pymonitor.checks.batch.arrays import Rows

# Times the usual magnitude. Integers are mostly ids, or marks such as the -100 that a loss ignores.
_EXTREME, _EXTREME_INTEGER = 30, 1000
# Below this, a finite input cannot be said to have overflowed anything.
_OVERFLOWING = 1e4


class UsualValues:
    def __init__(self) -> None:
        self._typical: dict[str, list[float]] = defaultdict(list)
        self._largest: dict[str, float] = {}
        self.may_be_nonfinite: set[str] = set()  # missing labels, padding or masks

    def learn(self, rows: Rows) -> None:
        """From a step that went well."""
        peaks = rows.peaks()
        if (finite := np.sort(peaks[np.isfinite(peaks)])).size < peaks.size:
            self.may_be_nonfinite.add(rows.name)
        if finite.size:
            self._typical[rows.name].append(finite[int(0.8 * len(finite))])
            self._largest[rows.name] = max(finite[-1], self._largest.get(rows.name, 0))

    def find_corrupt(self, rows: Rows, made_nonfinite: bool) -> dict[int, float]:
        """The position and the magnitude of each row that could have caused such a step."""
        peaks, typical = rows.peaks(), self._typical.get(rows.name)
        is_finite = np.isfinite(peaks)
        references = [np.median(typical)] if typical else []
        if is_finite.sum() >= 4:
            references.append(np.median(peaks[is_finite]))
        factor = _EXTREME_INTEGER if rows.is_integer else _EXTREME
        limit = factor * max(references, default=0) or np.inf
        limit = max(limit, 2 * self._largest.get(rows.name, 0), _OVERFLOWING * made_nonfinite)
        is_corrupt = is_finite & (peaks > limit)
        if made_nonfinite and rows.name not in self.may_be_nonfinite:
            is_corrupt |= ~is_finite
        return {int(row): float(peaks[row]) for row in np.flatnonzero(is_corrupt)}
