"""The layers that the gradient does not reach.

Layers are taken in the optimizer's order. If that is not the order of the forward pass, the place
may be missed.
"""

from typing import NamedTuple

import numpy as np

from pymonitor.diagnosis.curve import Curve, Floats
from pymonitor.diagnosis.evidence import Words, words
from pymonitor.diagnosis.first_layers import largest_by_layer
from pymonitor.diagnosis.losses import Losses
from pymonitor.formats.steps import NORM_INTERVAL

# A layer's gradient has vanished if it is under this share of the largest layer's.
_VANISHED = 1e-4
# That must hold for this share of the layers, and on more than one measurement if there are any.
_DEAD_SHARE = 1 / 5
# A weight with a smaller norm at first was initialised to zero.
ZERO_INIT = 1e-3
# Weight decay leaves a dead weight jittering below this norm, which is no growth.
_JITTER = 1e-2
# Enough measurements of the layers to date a stall, and the steps within which one is recent.
_MEASUREMENTS, _RECENT_ROWS = 100, 1000


class DeadLayers(NamedTuple):
    """The layers that the gradient does not reach, which are the first ones."""

    dead: list[str]
    alive: str | None  # the next layer
    share: float  # the largest of their gradients, over the largest of all
    layers: int
    has_no_output: bool = False  # the next layer's weight has no gradient, so its input is 0

    def is_milder_than(self, other: "DeadLayers") -> bool:
        return (len(self.dead), -self.share) < (len(other.dead), -other.share)

    def describe(self) -> Words:
        last = self.dead[-1]
        where = f"{last} and all before it" if self.dead[1:] else last
        size = "exactly 0" if self.share == 0 else f"at most {self.share:.0e} of the largest"
        return words(
            f"Not even the last layer, {last}, gets a gradient, so it dies between there and the "
            "loss, unless that layer's input is all zeros."
            if self.alive is None
            else f"The gradient dies between layers {last} and {self.alive}: it is {size} in layer "
            f"{where} ({len(self.dead)} of {self.layers} layers).",
            last_dead_layer=last,
            first_live_layer=self.alive,
        )


def since(curve: Curve, step: int) -> DeadLayers | None:
    steps, names, norms = curve.take(slice(-_RECENT_ROWS, None)).by_layer("param_norms")
    if curve["grad_norm"][-1] == 0:
        return _dead_layers(names, np.zeros(len(names)))
    return _dead_layers(names, norms[:, -1]) if steps and steps[-1] > step else None


def has_none_since(curve: Curve, step: int) -> bool:
    """Whether no parameter had a gradient at all, on the steps that list those that have one."""
    later = curve.take((curve["step"] >= step) & (curve["step"] % NORM_INTERVAL == 0))
    is_measured = later.has_detail("weight_norms").any()
    return bool(is_measured and not later.has_detail("param_norms").any())


def lasting(curve: Curve, losses: Losses) -> tuple[int, DeadLayers] | None:
    """Those that were dead at each of the latest measurements, with the step of the first."""
    steps, names, norms = curve.by_layer("param_norms", at_most=_MEASUREMENTS)
    latest: list[DeadLayers] = []  # from the last measurement back
    for column in reversed(range(len(steps))):
        layers = _dead_layers(names, norms[:, column])
        if layers is None or layers.alive is None or len(layers.dead) < _DEAD_SHARE * layers.layers:
            break
        latest.append(layers)
    if not latest or len(latest) < min(len(steps), 2):
        return None
    is_opening = len(latest) == 1 or latest[0].is_milder_than(latest[1])
    if is_opening and _has_zero_init(curve):
        return None
    if len(latest) == len(steps) and losses.begins_midway:
        return None  # those layers may have been frozen, long after the loss fell
    layers, step = latest[0], steps[-len(latest)]
    if layers.share == 0 and _has_grown(curve, layers.dead, step):
        return None
    return step, layers


def _has_zero_init(curve: Curve) -> bool:
    """Behind a matrix or a gate that starts at zero, the first gradients are zero by design."""
    _, names, norms = curve.by_layer("weight_norms", at_most=1)
    starts = zip(names, norms.ravel(), strict=True)
    return not names or any(norm < ZERO_INIT and not name.endswith("bias") for name, norm in starts)


def _has_grown(curve: Curve, layers: list[str], since: int) -> bool:
    """Then they get a gradient on other steps, as experts or tasks that take turns do."""
    steps, names, norms = curve.by_layer("weight_norms", at_most=_MEASUREMENTS)
    norms = norms[:, np.array(steps) > since]  # momentum can outlast the gradient by one of them
    growth = np.where(norms[:, 1:] > _JITTER, np.diff(norms), 0)
    grown = largest_by_layer(names, np.fmax.reduce(growth, axis=1, initial=0))
    return any(grown.get(layer, 0) > 0 for layer in layers)


def _dead_layers(names: list[str], norms: Floats) -> DeadLayers | None:
    layers = largest_by_layer(names, norms)
    order, sizes = list(layers), np.array(list(layers.values()))
    if not order or not np.isfinite(largest := sizes.max()):
        return None
    if largest == 0:
        return DeadLayers(order, None, 0, len(order))
    count = int((sizes > (0 if sizes[0] == 0 else _VANISHED * largest)).argmax())
    if count == 0:
        return None
    share, alive = float(sizes[:count].max() / largest), order[count]
    has_no_output = dict(zip(names, norms, strict=True)).get(f"{alive}.weight") == 0
    return DeadLayers(order[:count], alive, share, len(order), has_no_output)
