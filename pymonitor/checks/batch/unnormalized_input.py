"""Inputs look like raw pixel values."""

import re

import numpy as np

from pymonitor.checks.batch.arrays import Rows
from pymonitor.diagnosis.finding import found
from pymonitor.records import Finding

_NOT_PIXELS = re.compile(r"(?<![a-z])(ids?|y)(?![a-z])|token|mask|label|target|box", re.IGNORECASE)
_PIXELS = re.compile(r"im(a?g)e?|pixel|frame|video", re.IGNORECASE)


def detect(step: int, arrays: list[Rows]) -> Finding | None:
    """Unless its name says otherwise, an array after the first may be a target."""
    # Integers other than bytes are ids.
    arrays = [
        rows
        for rows in arrays
        if ("float" in rows.dtype or (rows.dtype == "uint8" and len(rows.shape) >= 3))
        and not _NOT_PIXELS.search(rows.name)
    ]
    inputs = arrays[:1] + [rows for rows in arrays[1:] if _PIXELS.search(rows.name)]
    return next(filter(None, (_describe(step, rows) for rows in inputs)), None)


def _describe(step: int, rows: Rows) -> Finding | None:
    is_bytes, name = rows.dtype == "uint8", rows.name
    are_points = len(rows.shape) == 3 and rows.shape[-1] in (2, 4)
    if rows.stored.shape[1] < 16 or are_points:
        return None
    finite = (values := rows.some_values())[np.isfinite(values)]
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
