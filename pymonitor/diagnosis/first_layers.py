"""Which layers moved first, before a spike or a rise.

A parameter is named only if it stands out from its own past and from the other parameters.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from pymonitor.diagnosis.curve import Curve, Flags, Floats, LayerFigures
from pymonitor.diagnosis.evidence import Words, words
from pymonitor.formats.steps import NORM_INTERVAL

# The measurements that show what is usual for a parameter.
_USUAL_SAMPLES = 5
# Fewer than these can all be tiny by chance, as the updates of a single bias are.
_FEWEST_SAMPLES = 3
# At most so many are named, and none with less than this share of the first, which only followed.
_NAMED, _FOLLOWER = 3, 1 / 10
# A bad gradient shows in the loss only after its update.
_LEAD_STEPS = 2
# In the first stretch, a measurement that is further ahead of the onset shows only learning.
_EARLY_LEAD_STEPS = 10
# Once a typical weight has grown by this factor, whatever stands out is only an after-effect.
_ALL_MOVED = 1.5
# An update stands out at this many times its own usual size, beyond what a typical one grew by.
_LARGER_UPDATE = 5
# A norm stands out if it grows by this factor, and by the second while it leaves its first value.
_GROWTH, _EARLY_GROWTH = 2, 10
# So does an update of this share of its weight, if that is this many times a typical one's.
_HUGE_RATIO, _TIMES_TYPICAL_RATIO = 0.1, 20
# A gradient stands out at this many times its usual norm, beyond what a typical layer's rose by.
_LARGER_GRADIENT = 3
# One under this share of the largest may be only rounding noise, which can rise by any factor.
_MATTERS = 1 / 10
_UNNAMED = re.compile(r"group\d+\.param\d+")


class FirstLayers(NamedTuple):
    source: Literal["weights", "gradients"]
    step: int
    names: list[str]
    sentences: str

    def describe(self) -> Words:
        return words(
            self.sentences, layers=self.names, layers_step=self.step, layers_from=self.source
        )


def find(curve: Curve, onset: int, rose_at: int, lasted: int | None) -> FirstLayers | None:
    """`onset` is the step of the first sign, and `rose_at` the one at which the loss rose."""
    end = rose_at + (lasted or NORM_INTERVAL)
    reach = (onset - (_USUAL_SAMPLES + 2) * NORM_INTERVAL, rose_at + NORM_INTERVAL)
    near = curve.take(slice(*curve["step"].searchsorted(reach)))
    # The weights come first, since one layer's change shows in the gradients of all the others.
    in_weights = next(_in_weights(near, onset, end), None)
    return in_weights or _in_gradients(near, onset - _LEAD_STEPS, rose_at, end)


def advice_from(evidence: dict[str, Any]) -> str | None:
    """For a finding that names the layers that moved first, a rate that went up, or both."""
    if "update_ratio" in evidence:
        return "Lower the learning rate"
    rate = "the learning rate, which had been going up" if "lr_step" in evidence else None
    if not (layers := evidence.get("layers")):
        return rate and f"Check {rate}"
    return f"Look at {layers[0]}, which moved first" + (f", and at {rate}" if rate else "")


def largest_by_layer(names: list[str], values: Floats) -> dict[str, float]:
    """A layer is the module that holds a parameter."""
    layers: dict[str, float] = {}
    for name, value in zip(names, values.tolist(), strict=True):
        if not np.isnan(value):
            layer = name if _UNNAMED.fullmatch(name) else name.rpartition(".")[0] or name
            layers[layer] = max(layers.get(layer, 0), value)
    return layers


def _in_weights(curve: Curve, onset: int, end: int) -> Iterator[FirstLayers]:
    """From the last sample before the onset on."""
    steps, names, norms = curve.by_layer("weight_norms")
    ratios = _aligned(curve.by_layer("update_ratios"), steps, names)
    updates = ratios * norms
    for now in range(max(int(np.searchsorted(steps, onset)) - 1, 0), len(steps)):
        step, past = steps[now], slice(max(now - _USUAL_SAMPLES, 0), now)
        # Layers leave their initial values at very different speeds, which is only learning.
        is_first_stretch = steps[max(now - 1, 0)] < NORM_INTERVAL
        if is_first_stretch and step < onset - _EARLY_LEAD_STEPS:
            continue
        # What starts from zero, as a bias or half of a LoRA pair does, grows fast by nature.
        is_recent = np.abs(np.array(steps) - step) < 2 * NORM_INTERVAL
        is_grown = ~(norms[:, is_recent] == 0).any(axis=1)
        growth = norms[:, now] / norms[:, max(now - 1, 0)]
        if _typical(growth[is_grown]) >= _ALL_MOVED:
            continue
        when = f"at step {step}" + (", before the loss rose," if step < onset else "")
        if now >= _FEWEST_SAMPLES and step < end:
            rises = updates[:, now] / np.fmax.reduce(updates[:, past], axis=1)
            is_large = ratios[:, now] >= _typical(ratios[:, now])
            if top := _standing_out(rises, is_large, _LARGER_UPDATE * max(_typical(rises), 1)):
                size = f"{rises[top[0]]:,.0f} times its usual size"
                yield _sign(step, names, top, f"{when} its update was {size}")
        if now:
            is_sudden = growth - 1 > ratios[:, now - 1] * (step - steps[now - 1])
            limit: float = _EARLY_GROWTH if is_first_stretch else _GROWTH
            if top := _standing_out(growth, is_grown & is_sudden, limit):
                between = f"between steps {steps[now - 1]} and {step}"
                yield _sign(step, names, top, f"{between} its norm grew {growth[top[0]]:,.1f}-fold")
        limit = max(_HUGE_RATIO, _TIMES_TYPICAL_RATIO * _typical(ratios[:, now]))
        if step < end and (top := _standing_out(ratios[:, now], is_grown, limit)):
            size = f"{ratios[top[0], now]:.2g} times its own norm"
            yield _sign(step, names, top, f"{when} its update was {size}")


def _in_gradients(curve: Curve, onset: int, rose_at: int, end: int) -> FirstLayers | None:
    steps, names, norms = curve.by_layer("param_norms")
    earlier = [i for i, step in enumerate(steps) if step < onset and curve.is_scheduled(step)]
    # The first step's gradients are like no later ones.
    earlier = earlier[1:] if len(earlier) > 1 and steps[earlier[0]] == 0 else earlier
    if not earlier:
        return None
    usual = np.median(norms[:, earlier[-_USUAL_SAMPLES:]], axis=1)
    for now in (i for i, step in enumerate(steps) if onset <= step < end):
        rises, step = norms[:, now] / usual, steps[now]
        # By layer, since large inputs raise the gradient of every weight, but not of its bias.
        if len(layers := largest_by_layer(names, rises)) < 2:
            return None
        typical = _typical(np.array(list(layers.values())))
        matters = norms[:, now] >= _MATTERS * np.fmax.reduce(norms[:, now])
        top = _standing_out(rises, matters, _LARGER_GRADIENT * max(typical, 1))
        has_spread = typical >= _LARGER_GRADIENT
        if has_spread and not top:
            return FirstLayers("gradients", step, [], "")
        if not top:
            continue
        where = (
            f"in {_listed(names, top)}: at step {step} it was up to {rises[top[0]]:,.0f} times its "
            f"usual norm there, and {typical:,.1f} times in a typical layer."
        )
        # Once the loss is up, an uneven gradient may only be the mark of an unusual batch.
        if step >= rose_at or has_spread:
            return FirstLayers(
                "gradients", step, [], f"As the loss rose, the gradient rose most {where}"
            )
        return FirstLayers(
            "gradients", step, [names[row] for row in top], f"The gradient moved first {where}"
        )
    return None


def _aligned(layers: LayerFigures, steps: list[int], names: list[str]) -> Floats:
    padded = np.pad(layers.values, (0, 1), constant_values=np.nan)
    rows = {name: row for row, name in enumerate(layers.names)}
    columns = {step: column for column, step in enumerate(layers.steps)}
    return padded[[rows.get(n, -1) for n in names]][:, [columns.get(s, -1) for s in steps]]


def _typical(values: Floats) -> float:
    """The lower median, so that one of two layers can stand out."""
    known = np.sort(values[np.isfinite(values) & (values > 0)])
    return float(known[(len(known) - 1) // 2]) if len(known) else np.inf


def _standing_out(values: Floats, is_eligible: Flags, limit: float) -> list[int]:
    rows = np.flatnonzero(is_eligible & np.isfinite(values) & (values >= limit))
    rows = rows[np.argsort(-values[rows], kind="stable")][:_NAMED]
    return [int(row) for row in rows if values[row] >= _FOLLOWER * values[rows[0]]]


def _sign(step: int, names: list[str], top: list[int], what: str) -> FirstLayers:
    others = f" Next came {_listed(names, top[1:])}." if top[1:] else ""
    sentences = (
        f"Of the layers, {names[top[0]]} moved first: {what}, unlike most others.{others} "
        "Check that layer's learning rate, and any code that changes it or its gradient."
    )
    return FirstLayers("weights", step, [names[row] for row in top], sentences)


def _listed(names: list[str], rows: list[int]) -> str:
    *others, last = (names[row] for row in rows)
    return f"{', '.join(others)} and {last}" if others else last
