"""Reads what the checks of the weights left in a record."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pymonitor import _native
from pymonitor.records import FrozenDict
from pymonitor.step_facts import Drift, Rounding

# Of a tensor's norm. Kernels that add in another order leave replicas closer than this.
_DRIFTED = 1e-5


class WeightContext(NamedTuple):
    """What the host knows of each parameter on a step that checks the weights."""

    is_replicated: Sequence[bool] = ()
    # Of those whose rounding is checked, and otherwise `None` and 0.
    dtypes: Sequence[str | None] = ()
    rates: Sequence[float] = ()
    is_below_initial_rate: bool = False


class WeightStats(NamedTuple):
    """The columns of WeightStats in csrc/core/weight_checks.h. A negative square was not read."""

    squares: NDArray[np.float64]
    own_squares: NDArray[np.float64]
    update_squares: NDArray[np.float64]
    fingerprint: NDArray[np.float64]
    gradient: NDArray[np.float64]
    unmoved_gradient: NDArray[np.float64]

    @classmethod
    def of(cls, words: NDArray[np.float64]) -> "WeightStats":
        return cls(*words.reshape(-1, _native.WEIGHT_STATS_WORDS).T)

    def norms(self, names: Sequence[str]) -> FrozenDict[float]:
        pairs = zip(names, self.squares.tolist(), strict=True)
        return FrozenDict({name: math.sqrt(square) for name, square in pairs if not square < 0})

    def ratios(self, names: Sequence[str]) -> FrozenDict[float]:
        """A tensor that was all zeros is compared with what it has become."""
        columns = self.update_squares.tolist(), self.own_squares.tolist()
        return FrozenDict(
            {
                name: math.sqrt(update / (own or update or 1))
                for name, update, own in zip(names, *columns, strict=True)
                if not update < 0
            }
        )

    def drift(self, names: Sequence[str], context: WeightContext) -> Drift | None:
        if not any(context.is_replicated):
            return None
        with np.errstate(all="ignore"):
            sizes = np.abs(self.fingerprint) / np.sqrt(self.squares)
        sizes[(self.fingerprint == 0) & (self.squares == 0)] = 0
        is_compared = np.isfinite(sizes) & np.array(context.is_replicated)
        if not is_compared.any():
            return None
        sizes[~is_compared] = 0
        drifted, worst = int((sizes > _DRIFTED).sum()), int(sizes.argmax())
        name = names[worst] if drifted else None
        return Drift(drifted, int(is_compared.sum()), float(sizes[worst]), name)

    def rounding(self, names: Sequence[str], context: WeightContext) -> Rounding | None:
        """Of the dtype that loses most."""
        found = []
        for dtype in filter(None, set(context.dtypes)):
            rows = np.flatnonzero([each == dtype for each in context.dtypes])
            with np.errstate(all="ignore"):
                total, unmoved = float(self.gradient[rows].sum()), self.unmoved_gradient[rows]
            if 0 < total < math.inf:
                share, worst = round(float(unmoved.sum()) / total, 3), rows[unmoved.argmax()]
                rate, is_below = context.rates[worst], context.is_below_initial_rate
                found.append(Rounding(share, dtype, names[worst], rate, is_below or None))
        return max(found, default=None)
