"""Whether the loss is a sum, which follows the amount of data in the step."""

from typing import NamedTuple

import numpy as np

from pymonitor.diagnosis.curve import Floats
from pymonitor.diagnosis.losses import Losses

# Fewer can follow a size by chance.
_MIN_ROWS = 20
# A size whose top and bottom tenths are closer than this makes no spikes.
_VARIES = 1.3
# Dividing by the size must leave at most this share of the roughness.
_SMOOTHER = 0.5
# Sizes that differ by a constant do equally well but for rounding, and the first is then named.
_TIE = 1.01


class SummedOver(NamedTuple):
    measure: str
    sizes: Floats

    def per_token(self, losses: Losses) -> Losses:
        """In the units of a batch of the usual size."""
        return Losses(losses.curve, losses.values / self.sizes * np.median(self.sizes))


def find_size(losses: Losses) -> SummedOver | None:
    curve, values = losses.curve, losses.values
    if len(losses) < _MIN_ROWS or values.min() <= 0:
        return None
    # For each micro-batch, since a varying count of those is another finding's business.
    batches = np.fmax(curve["batches"], 1)
    samples = curve["samples"] / batches
    sizes = {
        "tokens": curve["tokens"] / batches,
        "samples": samples,
        "length": curve["length"],
        "samples times length": samples * curve["length"],
    }
    roughness = {name: _roughness(values / size) for name, size in sizes.items() if _varies(size)}
    if not roughness or (least := min(roughness.values())) > _SMOOTHER * _roughness(values):
        return None
    name = next(name for name in roughness if roughness[name] <= _TIE * least)
    return SummedOver(name, sizes[name])


def _varies(size: Floats) -> bool:
    if not (np.isfinite(size).all() and size.min() > 0):
        return False
    low, high = np.quantile(size, (0.1, 0.9))
    return bool(high > _VARIES * low)


def _roughness(values: Floats) -> float:
    return float(np.diff(np.log(values)).std())
