"""Where a value goes on a chart, from 0 to 1, and which values get a label."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pymonitor.diagnosis.curve import Floats

_LARGEST = 1e100  # so that no difference overflows
_FIRST_VALUES = 10
_UNITS = ((10**9, "G"), (10**6, "M"), (1000, "k"))


class Tick(NamedTuple):
    place: float
    label: str


@dataclass(frozen=True)
class Axis:
    """On a logarithmic one, `low` and `high` are exponents."""

    low: float
    high: float
    is_log: bool = False

    @classmethod
    def of_steps(cls, first: float, last: float) -> "Axis":
        return cls(first, last + (last - first) / 250) if last > first else cls(first - 1, last + 1)

    @classmethod
    def of_values(cls, lines: list[Floats], may_crop: bool = True) -> "Axis":
        """With `may_crop`, it leaves out rare extremes that would flatten all the rest."""
        lines = [kept.clip(-_LARGEST, _LARGEST) for v in lines if len(kept := v[np.isfinite(v)])]
        if not lines:
            return cls(0, 1)
        low, high = min(v.min() for v in lines), max(v.max() for v in lines)
        bulk = np.array([_bulk(values) for values in lines])
        if may_crop:
            is_log = low >= 0 and bulk.max() > 20 * bulk[:, 1].min() > 0
        else:
            is_log = low >= 0 and high > 20 * min(v.max() for v in lines) > 0
        if is_log:
            lines = [np.log10(values[values > 0]) for values in lines]
            low, high = min(v.min() for v in lines), max(v.max() for v in lines)
            bulk = np.array([_bulk(values) for values in lines])
            low = low if may_crop else max(low, min(v.max() for v in lines) - 2)
        if may_crop and (span := np.ptp(bulk)) > 0:
            high = high if high < bulk.max() + 2 * span else bulk.max() + span / 4
            low = low if low > bulk.min() - 2 * span else bulk.min() - span / 4
        margin = max((high - low) / 25, abs(high) * 1e-9, 1e-300) if high > low else abs(high) / 2
        return cls(float(low - (margin or 1)), float(high + (margin or 1)), bool(is_log))

    def place(self, values: Any) -> Any:
        scaled = np.log10(np.maximum(values, 1e-300)) if self.is_log else values
        return (np.clip(scaled, -_LARGEST, _LARGEST) - self.low) / (self.high - self.low)

    def value_ticks(self) -> list[Tick]:
        if not self.is_log:
            values, spacing = _round_values(self.low, self.high, 0)
            digits = 1 + math.floor(math.log10(max(*np.abs(values), spacing) / spacing) + 0.5)
            return [Tick(self.place(value), number(value, max(digits, 4))) for value in values]
        if self.high - self.low > 2.5:
            values = 10 ** _round_values(self.low, self.high, 1)[0]
        else:
            values = np.outer(10.0 ** (math.floor(self.low) + np.arange(4)), (1, 2, 5)).ravel()
        ticks = (Tick(self.place(value), number(value)) for value in values)
        return [tick for tick in ticks if 0 <= tick.place <= 1]

    def step_ticks(self) -> list[Tick]:
        steps, spacing = _round_values(self.low, self.high, 1)
        fitting = (u for u in _UNITS if spacing >= u[0] / 5 and self.high >= 2 * u[0])
        unit, suffix = next(fitting, (1, ""))
        return [Tick(self.place(s), f"{s / unit:.12g}{suffix}" if s else "0") for s in steps]


def number(value: float, digits: int = 4) -> str:
    rounded = float(f"{value:.{digits}g}") + 0.0  # which has no negative zero
    mantissa, _, exponent = f"{rounded:.{max(digits, 5)}g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def _bulk(values: Floats) -> tuple[float, float, float]:
    """Nearly the lowest, a low one, and nearly the highest. A run's start is never an extreme."""
    sample = np.sort(values[:: len(values) // 20_000 + 1])
    lowest, low, highest = (
        sample[round(share * (len(sample) - 1))] for share in (0.01, 0.05, 0.99)
    )
    start = np.sort(values[:_FIRST_VALUES])[len(values[:_FIRST_VALUES]) // 2]
    return min(lowest, start, values[0]), low, max(highest, start, values[0])


def _round_values(low: float, high: float, least_spacing: float) -> tuple[Floats, float]:
    """At most six, which is what a phone has room for, and the distance between them."""
    wanted = max((high - low) / 5.5, least_spacing)
    power = 10.0 ** math.floor(math.log10(wanted))
    spacing = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= wanted)
    counts = np.arange(math.ceil(low / spacing), math.floor(high / spacing) + 1, dtype=np.float64)
    return counts * spacing, spacing
