"""Whether the loss jumps on the first or the last step of each epoch, and what differs there."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pymonitor.diagnosis.curve import Curve, Floats, Rows
from pymonitor.diagnosis.losses import Losses

# An edge is compared with the median of this many rows before it, so an epoch needs as many.
_BEFORE = 3
# A difference in the batches there is evidence too, so fewer edges will do with one.
_MIN_EDGES, _MIN_EDGES_THAT_DIFFER = 4, 2
# A batch differs if it is off by this share of the usual one.
_DIFFERS = 0.1
# Nobody would notice a smaller jump on a chart.
_LEAST_RATIO = 1.25
# The edges' median must be this many of its standard errors above the other rows', and with many
# edges, still this many deviations.
_STANDARD_ERRORS, _DEVIATIONS = 5, 1.5
# It is regular if this share of the edges get a third of the way there.
_REGULAR_SHARE = 0.7
# A normal deviation, in median absolute deviations.
_NORMAL_DEVIATION = 1.48
# A loss that reaches zero is lifted by this share of its range, so that it has ratios.
_LIFT = 0.1


class EdgeJump(NamedTuple):
    position: str  # "first" or "last"
    rows: Rows
    ratio: float
    differences: dict[str, tuple[float, float]]  # at the edges, and on the steps before them


def known_starts(curve: Curve) -> Rows:
    """Among thinned rows the epoch changes too, but the edge itself may be missing."""
    starts, spans = curve.epoch_starts(), curve.spans()
    rows_before = (starts[:, None] - np.arange(_BEFORE + 1)).clip(0)
    known: Rows = starts[(spans[rows_before] == 1).all(axis=1)]
    return known


def find_jumps(losses: Losses) -> list[EdgeJump]:
    firsts = known_starts(losses.curve)
    if len(firsts) < _MIN_EDGES_THAT_DIFFER or _BEFORE * len(firsts) > len(losses):
        return []
    jumps, found = _jumps(losses.values), []
    for position, rows in (("first", firsts), ("last", firsts - 1)):
        rows = rows[rows >= _BEFORE]
        is_other = np.arange(len(losses)) >= _BEFORE
        is_other[rows] = False
        differences = _differences(losses.curve, rows) if len(rows) else {}
        enough = _MIN_EDGES_THAT_DIFFER if differences else _MIN_EDGES
        if len(rows) >= enough and _stand_out(jumps[rows], jumps[is_other]):
            ratio = float(np.exp(np.median(jumps[rows])))
            found.append(EdgeJump(position, rows, ratio, differences))
    return found


def _jumps(values: Floats) -> Floats:
    """Each row against those before it, as the logarithm of a ratio."""
    shift = 0 if values.min() > 0 else _LIFT * np.ptp(values) - values.min()
    logs = np.log(values + shift)
    before = np.median(sliding_window_view(logs[:-1], _BEFORE), axis=1)
    return np.concatenate([np.zeros(_BEFORE), logs[_BEFORE:] - before])


def _stand_out(at_edges: Floats, others: Floats) -> bool:
    middle = np.median(others)
    deviation = _NORMAL_DEVIATION * np.median(np.abs(others - middle))
    deviations = max(_DEVIATIONS, _STANDARD_ERRORS / np.sqrt(len(at_edges)))
    margin = max(np.log(_LEAST_RATIO), deviation * deviations)
    is_regular = (at_edges > middle + margin / 3).mean() >= _REGULAR_SHARE
    return bool(is_regular and np.median(at_edges) > middle + margin)


def _differences(curve: Curve, rows: Rows) -> dict[str, tuple[float, float]]:
    batches = curve["batches"]
    lengths = curve["tokens"] / curve["samples"] if "tokens" in curve.columns else curve["length"]
    sizes = {"micro_batches": batches, "batch_size": curve["samples"] / batches, "length": lengths}
    before = (rows[:, None] - np.arange(1, _BEFORE + 1)).ravel()
    differences = {}
    for name, size in sizes.items():
        at_edge, usual = float(np.median(size[rows])), float(np.median(size[before]))
        if abs(at_edge - usual) > _DIFFERS * usual:
            differences[name] = at_edge, usual
    return differences
