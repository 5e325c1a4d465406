"""Lowers the learning rates for the length of a step, so that no scheduler sees it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor


def highest_rate(groups: list[dict[str, Any]]) -> float:
    """0 if none is known. Reading one from a device would be a wait."""
    rates = (group.get("lr") for group in groups)
    known = (r for r in rates if r is not None and not (isinstance(r, Tensor) and not r.is_cpu))
    return max(map(float, known), default=0.0)


@contextlib.contextmanager
def scaled_rates(groups: list[dict[str, Any]], factor: float) -> Iterator[None]:
    changes = [
        (group, rate, rate * factor)
        for group in groups
        if factor != 1 and (rate := group.get("lr")) is not None
    ]
    try:
        for group, _, scaled in changes:
            group["lr"] = scaled
        yield
    finally:
        for group, rate, scaled in changes:
            if (now := group["lr"]) is scaled:
                group["lr"] = rate
            elif isinstance(now, float) and isinstance(rate, float) and now**2 < rate * scaled:
                # The step has set a rate nearer to the scaled one, so it made it from that. The
                # factor would otherwise compound.
                group["lr"] = now / factor
