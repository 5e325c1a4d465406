"""Steps are getting slower."""

from dataclasses import dataclass

import numpy as np

from pymonitor.diagnosis import vitals
from pymonitor.diagnosis.curve import Curve, Floats, Rows
from pymonitor.diagnosis.evidence import Context, Evidence, Words, brought_up_to_date, words
from pymonitor.diagnosis.registry import Check
from pymonitor.diagnosis.view import RunView

CHECK = Check(
    code="slowdown",
    reads=("curve",),
    headline="steps have been getting slower since step {step}",
    advice="Look for what is growing",
    role="symptom",
    precedence=340,
)


# The run is cut into these stages, of which the first two show how fast it was.
_STAGES, _STAGE_ROWS = 6, 10
# A stage counts by its fastest steps, since a busy machine or an evaluation only ever adds time.
_FASTEST = 0.1
# Steps creep if they slow down by the first factor in all, and by the second in each third.
_CREEP, _CREEP_A_THIRD = 1.8, 1.15
# A sudden slowing by this factor counts only once it has cost this many seconds.
_DROP, _COSTLY_SECONDS = 1.5, 30
# Other programs come and go, and so make steps in the curve. A leak adds this share of its time at
# every stage, and is worth a warning from this factor.
_LEAK_SHARE, _LEAK_RATIO = 1 / 15, 3
# The slowing is dated from the stage that is slower by this factor.
_SHOWS = 1.2
# Waits or batches explain it if they have grown by this factor, and waits take this share.
_GROWN, _WAITING_SHARE = 1.5, 1 / 3

_ADVICE = {
    "hook_leak": "Hooks are piling up: see the hook_leak finding.",
    "data_stall": "The time goes into waiting for the loader.",
    "batch_size": "The batches have grown too, which may be all there is to it.",
    "memory_growth": "Memory is growing too: see the memory_growth finding.",
    None: "Look for something that grows with each step, or for a busy machine.",
}


@dataclass(frozen=True)
class Slowdown(Evidence):
    first_seconds: float
    last_seconds: float
    cause: str | None

    def describe(self, context: Context) -> Words:
        return words(
            f"A step took {1000 * self.first_seconds:.3g} ms at first and takes "
            f"{1000 * self.last_seconds:.3g} ms now.",
            _ADVICE[self.cause],
            first_seconds=self.first_seconds,
            last_seconds=self.last_seconds,
            ratio=self.last_seconds / self.first_seconds,
            cause=self.cause,
        )


def detect(run: RunView, earlier: list[Slowdown]) -> list[Slowdown]:
    return brought_up_to_date(earlier, map(_find, run.even_curves))


def _find(curve: Curve) -> Slowdown | None:
    seconds = curve.step_seconds()
    rows = np.flatnonzero((seconds > 0) & ~curve.where("action", "skip"))
    if len(rows) < _STAGE_ROWS * _STAGES:
        return None
    stages = np.array_split(rows, _STAGES)
    times = np.array([np.quantile(seconds[stage], _FASTEST) for stage in stages])
    first, last = times[:2].min(), times[-1]
    is_costly = (seconds[rows] - times.min()).sum() * np.median(curve.spans()) > _COSTLY_SECONDS
    thirds = times.reshape(3, -1).mean(axis=1)
    is_creeping = last > _CREEP * first and (thirds[1:] > _CREEP_A_THIRD * thirds[:-1]).all()
    has_dropped = times[-2:].min() > _DROP * times[:2].max() and is_costly
    if not (is_creeping or has_dropped):
        return None
    cause = _cause(curve, stages[0], stages[-1])
    is_steady = (np.diff(times) > _LEAK_SHARE * (last - times[0])).all()
    is_leak = is_steady and (last > _LEAK_RATIO * first or is_costly)
    step = curve.step_at(stages[int((times > _SHOWS * first).argmax())][0])
    is_fault = cause != "batch_size" and (cause or is_leak)
    return Slowdown(step, "warning" if is_fault else "info", first, last, cause)


def _cause(curve: Curve, first: Rows, last: Rows) -> str | None:
    def has_grown(values: Floats) -> bool:
        return bool(values[last].mean() > _GROWN * values[first].mean())

    if vitals.hook_growth(curve):
        return "hook_leak"
    waits = curve["wait"]
    if has_grown(waits) and waits[last].sum() > _WAITING_SHARE * curve["seconds"][last].sum():
        return "data_stall"
    if has_grown(curve["samples"] * np.fmax(curve["length"], 1)):
        return "batch_size"
    return "memory_growth" if vitals.memory_growth(curve) else None
