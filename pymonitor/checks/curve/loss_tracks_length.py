"""The loss is a sum, so it follows the amount of data in the step."""

import numpy as np

from pymonitor.checks.curve.excursions import Series
from pymonitor.diagnosis.curve import Floats
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="loss_tracks_length",
    reads=("curve",),
    headline="its spikes follow the size of the batch",
    advice="Divide it by that size",
    role="symptom",
    precedence=280,
)


def detect(series: Series) -> tuple[list[Finding], Series]:
    """Also returns the series for each token, if that is the smooth one."""
    curve, values = series.curve, series.values
    if len(series) < 20 or values.min() <= 0:
        return [], series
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
    if not roughness or min(roughness.values()) > _roughness(values) / 2:
        return [], series
    name = next(name for name in roughness if roughness[name] <= 1.01 * min(roughness.values()))
    size = sizes[name]
    correlation = np.corrcoef(np.diff(np.log(values)), np.diff(np.log(size)))[0, 1]
    finding = found(
        "loss_tracks_length",
        "info",
        curve.step_at(0),
        f"The spikes in the loss follow the batch's {name}, from {size.min():g} to "
        f"{size.max():g} (correlation {correlation:.2f}), and are harmless: per token the curve is "
        "smooth. The loss is a sum. Divide it by the number of tokens to see the real progress.",
        measure=name,
        correlation=correlation,
        smallest=size.min(),
        largest=size.max(),
    )
    return [finding], Series(curve, values / size * np.median(size))


def _varies(size: Floats) -> bool:
    if not (np.isfinite(size).all() and size.min() > 0):
        return False
    low, high = np.quantile(size, (0.1, 0.9))
    return bool(high > 1.3 * low)


def _roughness(values: Floats) -> float:
    return float(np.diff(np.log(values)).std())
