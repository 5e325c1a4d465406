"""The learning rates of an optimizer's groups, as far as the host knows them."""

from typing import Any

from torch import Tensor


def read_rates(groups: list[dict[str, Any]], key: str = "lr") -> list[float | None]:
    """`None` for a group that has none, and for one on a device, where reading is a wait."""
    rates: list[float | None] = []
    for group in groups:
        if type(rate := group.get(key)) is not float:
            is_readable = isinstance(rate, Tensor) and rate.is_cpu and rate.numel() == 1
            rate = rate.item() if is_readable else rate  # type: ignore[union-attr]
            rate = float(rate) if isinstance(rate, int | float) else None
        rates.append(rate)
    return rates
