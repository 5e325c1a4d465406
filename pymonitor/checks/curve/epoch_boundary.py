"""The loss jumps on the first or the last step of each epoch."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pymonitor.checks.curve.excursions import Series
from pymonitor.diagnosis.curve import Curve, Flags, Floats, Rows
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="epoch_boundary",
    reads=("curve",),
    headline="the loss jumps between epochs",
    advice="Look at how an epoch ends and begins",
    role="symptom",
    precedence=250,
    once_per=("position",),
)

_BEFORE = 3
_CAUSES = {
    "micro_batches": (
        "micro-batches",
        "Micro-batches left over at an epoch's end go into another update: count them across "
        "epochs, or step on the remainder and divide by its true number.",
    ),
    "batch_size": (
        "samples a batch",
        "A very small batch is noisy, above all through BatchNorm: pass drop_last=True. A very "
        "large one shows in a summed loss: take the mean.",
    ),
    "length": (
        "positions a sample",
        "The data is ordered by length and the loss is a sum: divide it by the number of tokens, "
        "and shuffle.",
    ),
}


def detect(series: Series) -> tuple[list[Finding], Flags]:
    """Also returns the rows that the findings explain."""
    explained = np.zeros(len(series), dtype=bool)
    firsts = series.curve.epoch_starts()
    if len(firsts) < 2 or 3 * len(firsts) > len(series):
        return [], explained
    jumps = _jumps(series.values)
    findings = []
    for position, rows in (("first", firsts), ("last", firsts - 1)):
        rows = rows[rows >= _BEFORE]
        is_other = np.arange(len(series)) >= _BEFORE
        is_other[rows] = False
        differences = _differences(series.curve, rows)
        if len(rows) >= (2 if differences else 4) and _stand_out(jumps[rows], jumps[is_other]):
            findings.append(_describe(series, rows, position, differences))
            explained[rows] = True
    return findings, explained


def _jumps(values: Floats) -> Floats:
    """Each row against those before it, as the logarithm of a ratio."""
    shift = 0 if values.min() > 0 else np.ptp(values) / 10 - values.min()
    logs = np.log(values + shift)
    before = np.median(sliding_window_view(logs[:-1], _BEFORE), axis=1)
    return np.concatenate([np.zeros(_BEFORE), logs[_BEFORE:] - before])


def _stand_out(at_edges: Floats, others: Floats) -> bool:
    middle = np.median(others)
    deviation = 1.48 * np.median(np.abs(others - middle))
    margin = max(np.log(1.25), deviation * max(1.5, 5 / np.sqrt(len(at_edges))))
    is_regular = (at_edges > middle + margin / 3).mean() >= 0.7
    return bool(is_regular and np.median(at_edges) > middle + margin)


def _differences(curve: Curve, rows: Rows) -> dict[str, tuple[float, float]]:
    """What is there at the edges, beside what is there on the steps before them."""
    batches = curve["batches"]
    lengths = curve["tokens"] / curve["samples"] if "tokens" in curve.columns else curve["length"]
    measures = zip(_CAUSES, (batches, curve["samples"] / batches, lengths), strict=True)
    before = (rows[:, None] - np.arange(1, _BEFORE + 1)).ravel()
    pairs = {name: (float(np.median(m[rows])), float(np.median(m[before]))) for name, m in measures}
    return {
        name: (at, usual) for name, (at, usual) in pairs.items() if abs(at - usual) > usual / 10
    }


def _describe(
    series: Series, rows: Rows, position: str, differences: dict[str, tuple[float, float]]
) -> Finding:
    ratio = float(np.exp(np.median(_jumps(series.values)[rows])))
    message = (
        f"The loss jumps about {ratio:.2g} times on the {position} step of each epoch "
        f"({len(rows)} epochs seen)."
    )
    for name, (at_edge, usual) in differences.items():
        unit, advice = _CAUSES[name]
        message += f" That step has {at_edge:g} {unit} against {usual:g} before it. {advice}"
    if not differences:
        message += (
            " Nothing recorded differs there. Suspect the order of the data, or a logged running "
            "average that is reset."
        )
    return found(
        "epoch_boundary",
        "warning" if differences else "info",
        series.curve.step_at(rows[0]),
        message,
        position=position,
        ratio=ratio,
        steps=series.curve["step"][rows[:100]].astype(int),
        **{name: {"at_edge": at, "usual": usual} for name, (at, usual) in differences.items()},
    )
