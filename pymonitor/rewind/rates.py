"""Lowers the learning rates for the length of a step, so that no scheduler sees it."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

# So that their shares fit in a checkpoint's string.
_MAX_SPARED_GROUPS = 5000
# A group whose share has fallen by this factor did not move with the highest rate.
_LOST_SHARE = 2


def scheduled_rates(groups: list[dict[str, Any]]) -> list[float]:
    """0 for one that is not known. Reading it from a device would be a wait."""
    rates = (group.get("lr") for group in groups)
    return [
        0.0 if r is None or (isinstance(r, Tensor) and not r.is_cpu) else float(r) for r in rates
    ]


class GroupShares:
    """The limit is on the highest rate. If one group's jumps a thousandfold, the same factor would
    all but freeze the others, so each keeps the share of the highest rate that it had before.

    Attributes:
        kept: Those shares, or none if the groups' rates have moved together.
    """

    def __init__(self, kept: Sequence[float] = ()) -> None:
        self.kept = list(kept)
        self._in_snapshots: dict[int, list[float]] = {}

    def factors(self, rates: list[float], factor: float) -> list[float]:
        factors, held = [factor] * len(rates), factor * max(rates, default=0.0)
        for index, (rate, share) in enumerate(zip(rates, self.kept, strict=False)):
            if rate > 0:
                factors[index] = min(1.0, max(factor, share * held / rate))
        return factors

    def note_snapshot(self, slot: int, rates: list[float], factor: float) -> None:
        used = [rate * each for rate, each in zip(rates, self.factors(rates, factor), strict=True)]
        self._in_snapshots[slot] = _shares_of(used)

    def go_back_to(self, slot: int, rates: list[float]) -> None:
        earlier = self._in_snapshots[slot][:_MAX_SPARED_GROUPS]
        pairs = zip(earlier, _shares_of(rates), strict=False)
        self.kept = earlier if any(then > _LOST_SHARE * now > 0 for then, now in pairs) else []


def _shares_of(rates: list[float]) -> list[float]:
    highest = max(rates, default=0.0)
    return [float(f"{r / highest:.3g}") if 0 < r <= highest < math.inf else 0.0 for r in rates]


@contextlib.contextmanager
def scaled_rates(groups: list[dict[str, Any]], factors: list[float]) -> Iterator[None]:
    changes = [
        (group, rate, rate * factor, factor)
        for group, factor in zip(groups, factors, strict=True)
        if factor != 1 and (rate := group.get("lr")) is not None
    ]
    try:
        for group, _, scaled, _ in changes:
            group["lr"] = scaled
        yield
    finally:
        for group, rate, scaled, factor in changes:
            if (now := group["lr"]) is scaled:
                group["lr"] = rate
            elif isinstance(now, float) and isinstance(rate, float) and now**2 < rate * scaled:
                # The step has set a rate nearer to the scaled one, so it made it from that. The
                # factor would otherwise compound.
                group["lr"] = now / factor
