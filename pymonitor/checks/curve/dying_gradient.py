"""Where the gradient of a run that is not learning dies, on its way back from the loss."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pymonitor.checks.curve.excursions import Series
from pymonitor.checks.curve.first_layers import largest_by_layer
from pymonitor.diagnosis.curve import Curve, Floats
from pymonitor.diagnosis.finding import counted, found
from pymonitor.records import Finding

_VANISHED = 1e-4  # of the largest layer's gradient
_FLAT_ROWS = 50


class _Cut(NamedTuple):
    """The layers that the gradient does not reach, which are the first ones."""

    dead: list[str]
    alive: str | None  # the next layer
    share: float  # the largest of their gradients, over the largest of all
    layers: int

    def is_milder_than(self, other: "_Cut") -> bool:
        return (len(self.dead), -self.share) < (len(other.dead), -other.share)

    def describe(self) -> str:
        if self.alive is None:
            return (
                f"Not even the last layer, {self.dead[-1]}, gets a gradient, so it dies between "
                "there and the loss, unless that layer's input is all zeros."
            )
        where = self.dead[-1] + (" and all before it" if self.dead[1:] else "")
        size = "exactly 0" if self.share == 0 else f"at most {self.share:.0e} of the largest"
        return (
            f"The gradient dies between layers {self.dead[-1]} and {self.alive}: it is {size} in "
            f"layer {where} ({len(self.dead)} of {self.layers} layers)."
        )

    def evidence(self) -> dict[str, Any]:
        return {"last_dead_layer": self.dead[-1], "first_live_layer": self.alive}


def add_to(finding: Finding, curve: Curve) -> Finding:
    """For a run that is already known to be dead."""
    steps, names, norms = curve.take(slice(-1000, None)).by_layer("param_norms")
    if not steps or finding.evidence["kind"] == "nonfinite":
        return finding
    if curve["grad_norm"][-1] == 0:
        cut = _find_cut(names, np.zeros(len(names)))
    else:
        cut = _find_cut(names, norms[:, -1]) if steps[-1] > finding.step else None
    if cut is None:
        return finding
    message = f"{finding.message} {cut.describe()}"
    return replace(finding, message=message, evidence={**finding.evidence, **cut.evidence()})


def detect(curve: Curve, series: Series) -> list[Finding]:
    """A flat loss alone is no fault, since a policy's or a GAN's is flat too."""
    if not (curve.details and _is_stalled(series)):
        return []
    steps, names, norms = curve.by_layer("param_norms", at_most=100)
    cuts: list[_Cut] = []
    for column in reversed(range(len(steps))):
        cut = _find_cut(names, norms[:, column])
        if cut is None or cut.alive is None or 5 * len(cut.dead) < cut.layers:
            break
        cuts.append(cut)
    if not cuts or len(cuts) < min(len(steps), 2):
        return []
    is_opening = len(cuts) == 1 or cuts[0].is_milder_than(cuts[1])
    if is_opening and _has_zero_init(curve):
        return []
    if len(cuts) == len(steps) and series.begins_midway:
        return []  # those layers may have been frozen, long after the loss fell
    cut, step = cuts[0], steps[-len(cuts)]
    if cut.share == 0 and _has_grown(curve, cut.dead, step):
        return []
    fix = (
        "Look there for units that are all dead, or for an output that is multiplied by 0."
        if cut.share == 0
        else "Look for saturated activations or too small an initialisation, or add normalisation "
        "and residual connections."
    )
    rows = int((series.curve["step"] >= step).sum())
    return [
        found(
            "dead_run",
            "warning",
            step,
            f"The loss is not falling, and part of the model has had next to no gradient whenever "
            f"it was measured in the last {counted(rows, 'step')}. {cut.describe()} {fix}",
            kind="stalled",
            rows=rows,
            loss=np.median(series.values[-_FLAT_ROWS:]),
            **cut.evidence(),
        )
    ]


def _is_stalled(series: Series) -> bool:
    """Whether the loss has stopped, not far below where it began."""
    if len(series) < _FLAT_ROWS:
        return False
    tail = series.values[-max(len(series) // 3, _FLAT_ROWS * 4 // 5) :]
    earlier, later = map(np.median, np.array_split(tail, 2))
    noise = 4 * np.median(np.abs(np.diff(tail))) / np.sqrt(len(tail))
    return bool(later > series.first_level / 2 > 0 and earlier - later < later / 50 + noise)


def _has_zero_init(curve: Curve) -> bool:
    """Behind a matrix or a gate that starts at zero, the first gradients are zero by design."""
    _, names, norms = curve.by_layer("weight_norms", at_most=1)
    starts = zip(names, norms.ravel(), strict=True)
    return not names or any(norm < 1e-3 and not name.endswith("bias") for name, norm in starts)


def _has_grown(curve: Curve, layers: list[str], since: int) -> bool:
    """Then they get a gradient on other steps, as experts or tasks that take turns do."""
    steps, names, norms = curve.by_layer("weight_norms", at_most=100)
    # Momentum can outlast the gradient by one sample, and decay leaves a weight jittering near 0.
    norms = norms[:, np.array(steps) > since]
    growth = np.where(norms[:, 1:] > 1e-2, np.diff(norms), 0)
    grown = largest_by_layer(names, np.fmax.reduce(growth, axis=1, initial=0))
    return any(grown.get(layer, 0) > 0 for layer in layers)


def _find_cut(names: list[str], norms: Floats) -> _Cut | None:
    layers = largest_by_layer(names, norms)
    order, sizes = list(layers), np.array(list(layers.values()))
    if not order or not np.isfinite(largest := sizes.max()):
        return None
    if largest == 0:
        return _Cut(order, None, 0, len(order))
    count = int((sizes > (0 if sizes[0] == 0 else _VANISHED * largest)).argmax())
    if count == 0:
        return None
    return _Cut(order[:count], order[count], float(sizes[:count].max() / largest), len(order))
