"""As much of a run's own steps as a report draws, in memory that does not grow with the run."""

from collections.abc import Callable

import numpy as np

from pymonitor.diagnosis.curve import Curve, Flags, Floats
from pymonitor.diagnosis.guard_counts import GuardCounts
from pymonitor.logs.verdicts import with_verdicts

# A run of up to this many steps is kept whole.
WHOLE_ROWS = 65_536
# Of a longer one, these first and last rows are, since the verdict reads the loss at both ends.
_FIRST_ROWS, _LAST_ROWS = 1024, 16_384
# Between them is a sample of up to this many, and the extremes of each stretch of so many of it.
_SAMPLE_ROWS, _ROWS_A_STRETCH = 16_384, 16


class KeptSteps:
    """It holds nothing that a restart abandoned.

    Attributes:
        points: The rows with a loss, those that a restart abandoned included.
        counts: They are complete after `finish`.
    """

    def __init__(self, on_part: Callable[[Curve], None] = lambda part: None) -> None:
        self.points, self.counts = 0, GuardCounts()
        self._on_part = on_part
        self._thinned, self._lead_in = Curve(), Curve()
        self._parts: list[Curve] = []
        self._rows, self._one_in = 0, 1

    def add(self, part: Curve) -> None:
        """Its steps only go up."""
        self._on_part(part)
        self.points += int(part.has("loss").sum())
        self._abandon_from(part.step_at(0))
        last = self._parts[-1] if self._parts else self._thinned
        self._parts.append(part.numbered_from(last["row"][-1] + 1 if len(last) else 0))
        self._rows += len(part)
        if self._rows > WHOLE_ROWS:
            self._thin()

    def finish(self) -> Curve:
        recent = self._counted(Curve.join(self._parts))
        self._parts = []
        return Curve.join([self._thinned, recent]).with_spans() if len(self._thinned) else recent

    def _abandon_from(self, step: int) -> None:
        while self._parts and self._parts[-1].step_at(-1) >= step:
            self._rows -= len(last := self._parts.pop())
            if len(rest := last.before(step)):
                self._parts.append(rest)
                self._rows += len(rest)
        if not self._parts:
            self._thinned, self._lead_in = self._thinned.before(step), self._lead_in.before(step)

    def _counted(self, rows: Curve) -> Curve:
        if not rows.is_guarded:
            # The rule needs the rows before these to know what is usual.
            judged = with_verdicts(Curve.join([self._lead_in, rows]))
            self._lead_in = rows.only(slice(-_LAST_ROWS, None))
            rows = judged.only(slice(len(judged) - len(rows), None))
        self.counts.add(rows)
        return rows

    def _thin(self) -> None:
        recent = Curve.join(self._parts)
        self._parts, self._rows = [recent.only(slice(-_LAST_ROWS, None))], _LAST_ROWS
        older = Curve.join([self._thinned, self._counted(recent.take(slice(-_LAST_ROWS)))])
        while older["row"][-1] / self._one_in > _SAMPLE_ROWS:
            self._one_in *= 2
        is_kept = older.is_in_sample(self._one_in) | (older["row"] < _FIRST_ROWS)
        stretches = older["row"] // (self._one_in * _ROWS_A_STRETCH)
        self._thinned = older.only(is_kept | _stands_out(older, stretches))


def _stands_out(curve: Curve, stretches: Floats) -> Flags:
    """In each stretch, the extremes, and the first row of each kind that a page marks."""
    bad_norm = curve.is_nonfinite("grad_norm")
    kinds = (
        *(curve.where("action", "skip"), curve.where("action", "clip")),
        *(curve.is_nonfinite("loss"), bad_norm, bad_norm & (curve["scaler_skipped"] == 0)),
        *(curve.has_detail("weight_norms"), curve.has_detail("param_norms")),
    )
    stands_out = np.zeros(len(curve), bool)
    firsts = np.flatnonzero(np.diff(stretches, prepend=-1))
    for rank in (curve["loss"], -curve["loss"], -curve["grad_norm"], *map(np.logical_not, kinds)):
        stands_out[np.lexsort((rank, stretches))[firsts]] = True
    return stands_out
