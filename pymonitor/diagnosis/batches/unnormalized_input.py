"""Inputs look like raw pixel values."""

import re

import numpy as np

from pymonitor.diagnosis.finding import found
from pymonitor.formats.curve import Floats
from pymonitor.records import Finding

_NOT_PIXELS = re.compile(r"(?<![a-z])(ids?|y)(?![a-z])|token|mask|label|target|box", re.IGNORECASE)


def detect(step: int, name: str, values: Floats, dtype: str) -> Finding | None:
    """`values` has one sample in each row. Integers other than bytes are ids, not pixels."""
    is_bytes = dtype == "uint8" and values.ndim >= 3
    if not ("float" in dtype or is_bytes) or values[0].size < 16 or _NOT_PIXELS.search(name):
        return None
    finite = values[np.isfinite(values)]
    if not finite.size or finite.min() < 0 or not 100 < finite.max() <= 255.001:
        return None
    # A mask has a few small classes and perhaps 255.
    between = finite[(finite > 40) & (finite < 250)]
    if between.size < finite.size / 50 or np.unique(between[:10_000]).size < 5:
        return None
    advice = "Divide by 255, then subtract the mean and divide by the deviation."
    return found(
        "unnormalized_input",
        # Bytes cannot enter a model as they are, so something later converts them.
        "info" if is_bytes else "warning",
        step,
        f"The input {name} ranges from {finite.min():g} to {finite.max():g}, like raw pixel "
        "values. Unless the model scales them itself, they make the first steps explode, or leave "
        f"its units dead. {advice}",
        input=name,
        min=finite.min(),
        max=finite.max(),
    )
