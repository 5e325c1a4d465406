"""The inputs look like raw pixel values, from 0 to 255."""

import re
from collections.abc import Iterator

import numpy as np

from pymonitor.checks.batch.helpers.arrays import BatchArray
from pymonitor.checks.batch.helpers.base import BatchChecker
from pymonitor.diagnosis.curve import Floats
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="unnormalized_input",
    reads=("batch",),
    headline="the inputs do not look normalised",
    advice="Scale the inputs",
    role="cause",
    precedence=110,
)

_NOT_PIXELS = re.compile(r"(?<![a-z])(ids?|y)(?![a-z])|token|mask|label|target|box", re.IGNORECASE)
_PIXELS = re.compile(r"im(a?g)e?|pixel|frame|video", re.IGNORECASE)
_MIN_PIXELS = 16  # of a sample. Fewer numbers are the columns of a table.
_POINT_WIDTHS = (2, 4)  # a list of points or boxes is measured in pixels, and is no picture
# The brightest value of a batch: above any percentage, and 255 at most but for rounding.
_DARKEST_PEAK, _BRIGHTEST_PEAK = 100, 255.001
# A mask has a few small classes and perhaps 255, while a picture has many shades in between.
_DARKEST_SHADE, _BRIGHTEST_SHADE = 40, 250
_MIN_SHADES, _MIN_SHADED_SHARE = 5, 1 / 50
_COUNTED_VALUES = 10_000  # enough to meet those shades, and quick to sort


def checkers() -> list[BatchChecker]:
    return [UnnormalizedInput()]


class UnnormalizedInput(BatchChecker):
    def __init__(self) -> None:
        self._finding: Finding | None = None

    def on_early_batch(self, step: int, arrays: list[BatchArray]) -> None:
        for array in () if self._finding else filter(_has_shape_of_pictures, _inputs(arrays)):
            finite = (values := array.some_values())[np.isfinite(values)]
            if _are_raw_pixels(finite):
                self._finding = _describe(step, array, finite)
                return

    def findings(self, can_reread: bool) -> Iterator[Finding]:
        if self._finding:
            yield self._finding


def _inputs(arrays: list[BatchArray]) -> list[BatchArray]:
    """Unless its name says otherwise, an array after the first may be a target."""
    # Integers other than bytes are ids, and so are bytes with no height and width.
    arrays = [
        array
        for array in arrays
        if ("float" in array.dtype or (array.dtype == "uint8" and len(array.shape) >= 3))
        and not _NOT_PIXELS.search(array.name)
    ]
    return arrays[:1] + [array for array in arrays[1:] if _PIXELS.search(array.name)]


def _has_shape_of_pictures(array: BatchArray) -> bool:
    are_points = len(array.shape) == 3 and array.shape[-1] in _POINT_WIDTHS
    return array.stored.shape[1] >= _MIN_PIXELS and not are_points


def _are_raw_pixels(values: Floats) -> bool:
    if not values.size or values.min() < 0 or not _DARKEST_PEAK < values.max() <= _BRIGHTEST_PEAK:
        return False
    shades = values[(values > _DARKEST_SHADE) & (values < _BRIGHTEST_SHADE)]
    return (
        shades.size >= _MIN_SHADED_SHARE * values.size
        and np.unique(shades[:_COUNTED_VALUES]).size >= _MIN_SHADES
    )


def _describe(step: int, array: BatchArray, values: Floats) -> Finding:
    return found(
        CHECK.code,
        # Bytes cannot enter a model as they are, so something later converts them.
        "info" if array.dtype == "uint8" else "warning",
        step,
        f"The input {array.name} ranges from {values.min():g} to {values.max():g}, like raw pixel "
        "values. Unless the model scales them itself, they make the first steps explode, or leave "
        "its units dead. Divide by 255, then subtract the mean and divide by the deviation.",
        input=array.name,
        min=values.min(),
        max=values.max(),
    )
