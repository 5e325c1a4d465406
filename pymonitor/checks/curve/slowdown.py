"""Steps are getting slower."""

from collections.abc import Iterator

import numpy as np

from pymonitor.checks.curve import hook_leak, memory_growth
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="slowdown",
    reads=("curve",),
    headline="steps have been getting slower since step {step}",
    advice="Look for what is growing",
    role="symptom",
    precedence=340,
)

_STAGES = 6


def detect(curve: Curve) -> Iterator[Finding]:
    seconds = curve.step_seconds()
    rows = np.flatnonzero((seconds > 0) & ~curve.where("action", "skip"))
    if len(rows) < 10 * _STAGES:
        return
    stages = np.array_split(rows, _STAGES)
    # The fastest steps, since a busy machine or an evaluation only ever adds time.
    times = np.array([np.quantile(seconds[stage], 0.1) for stage in stages])
    ratio, lost = times[-1] / times[:2].min(), seconds[rows].sum() - len(rows) * times.min()
    thirds = times.reshape(3, -1).mean(axis=1)
    is_creeping = ratio > 1.8 and (thirds[1:] > 1.15 * thirds[:-1]).all()
    has_dropped = times[-2:].min() > 1.5 * times[:2].max() and lost > 30
    if not (is_creeping or has_dropped):
        return
    cause, advice = _cause(curve, stages[0], stages[-1])
    # Other programs come and go, and so make steps in the curve. A leak adds time at every stage.
    is_leak = (np.diff(times) > (times[-1] - times[0]) / 15).all() and (ratio > 3 or lost > 30)
    yield found(
        "slowdown",
        "warning" if cause != "batch_size" and (cause or is_leak) else "info",
        curve.step_at(stages[int((times > 1.2 * times[:2].min()).argmax())][0]),
        f"A step took {1000 * times[:2].min():.3g} ms at first and takes {1000 * times[-1]:.3g} ms "
        f"now. {advice}",
        first_seconds=times[:2].min(),
        last_seconds=times[-1],
        ratio=ratio,
        cause=cause,
    )


def _cause(curve: Curve, first: np.ndarray, last: np.ndarray) -> tuple[str | None, str]:
    def has_grown(values: np.ndarray) -> bool:
        return bool(values[last].mean() > 1.5 * values[first].mean())

    if any(hook_leak.detect(curve)):
        return "hook_leak", "Hooks are piling up: see the hook_leak finding."
    if has_grown(curve["wait"]) and curve["wait"][last].sum() > curve["seconds"][last].sum() / 3:
        return "data_stall", "The time goes into waiting for the loader."
    if has_grown(curve["samples"] * np.fmax(curve["length"], 1)):
        return "batch_size", "The batches have grown too, which may be all there is to it."
    if any(memory_growth.detect(curve)):
        return "memory_growth", "Memory is growing too: see the memory_growth finding."
    return None, "Look for something that grows with each step, or for a busy machine."
