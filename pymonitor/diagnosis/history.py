"""What the engine remembers of a run's steps, in memory that does not grow with the run.

The latest rows are all kept. Of the older ones, it keeps an even sample, and in full the stretches
that a check may still need: the start, the latest edges of epochs, and the onset and the peak of a
trouble that has not ended.
"""

import math
from collections.abc import Iterable

import numpy as np

from pymonitor.diagnosis.curve import Curve, Flags
from pymonitor.diagnosis.view import RunView

# The most rows that are kept in full. A shorter run is never thinned.
WINDOW = 16_384

# The rest are shares of the window.
# These stay in full when it is thinned, and the first of them show a check what is usual.
_CONTEXT = 1 / 4
# These are left open at its end, since the rows after a spike or a rise show what it was.
_OPEN = 3 / 16
_SAMPLE = 1 / 4
# The start has the untrained model's loss, and the first measurements of the layers.
_START = 1 / 32
# Before an onset are the seven measurements of the layers that show what was usual.
_BEFORE_AN_ONSET, _AFTER_AN_ONSET = 1 / 16, 1 / 64
# Of the edges of epochs and of rewinds, this many of the latest, each with the rows before it.
_EDGES, _BEFORE_AN_EDGE = 64, 5


class History:
    """What it holds depends on the rows alone, and not on how they were cut into parts."""

    def __init__(self) -> None:
        self._older = Curve()
        self._parts: list[Curve] = []
        self._recent_rows = 0
        self._next_row = 0.0
        self._one_in = 1  # of the older rows is in the sample
        self._is_own = False
        self.last_step = -math.inf
        self.settled_before = -math.inf

    @property
    def room(self) -> int:
        return WINDOW - self._recent_rows

    def add(self, part: Curve) -> None:
        """Its steps follow the last one, and it fits in the room."""
        self._parts.append(part.numbered_from(self._next_row))
        self._recent_rows += len(part)
        self._next_row += len(part)
        self._is_own = part.is_guarded or part.is_watched
        self.last_step = part.step_at(-1)

    def recent(self) -> Curve:
        if len(self._parts) != 1:
            self._parts = [Curve.join(self._parts)]
        return self._parts[0]

    def view(self, is_settling: bool = False) -> RunView:
        recent = self.recent()
        whole = Curve.join([self._older, recent]).with_spans()
        # A part can bring a column for the sake of rows that are not here.
        columns = {name: each for name, each in whole.columns.items() if not np.isnan(each).all()}
        curve = Curve(columns, whole.details, self._is_own and "scaler_skipped" not in columns)
        open_from = recent.step_at(-_rows(_OPEN)) if is_settling else math.inf
        return RunView(curve, len(self._older), self._one_in, self.settled_before, open_from)

    def thin(self, settled_before: float, onsets: Iterable[int]) -> None:
        recent, context = self.recent(), _rows(_CONTEXT)
        older = Curve.join([self._older, recent.take(slice(-context))])
        while older["row"][-1] / self._one_in > _rows(_SAMPLE):
            self._one_in *= 2
        self._older = older.only(older.is_in_sample(self._one_in) | _is_needed(older, onsets))
        self._parts, self._recent_rows = [recent.only(slice(-context, None))], context
        self.settled_before = settled_before

    def abandon_from(self, step: int) -> None:
        self._older, recent = self._older.before(step), self.recent().before(step)
        self._parts, self._recent_rows = [recent], len(recent)
        self.settled_before = min(self.settled_before, step)
        if last := recent or self._older:
            self.last_step, self._next_row = last.step_at(-1), last["row"][-1] + 1
        else:
            self.last_step, self._next_row, self._one_in = -math.inf, 0, 1


def _rows(share: float) -> int:
    return int(share * WINDOW)


def _is_needed(curve: Curve, onsets: Iterable[int]) -> Flags:
    rows = curve["row"]
    is_needed = rows < _rows(_START)
    losses = np.nan_to_num(curve["loss"], nan=-np.inf, posinf=-np.inf)
    for place in curve["step"].searchsorted(list(onsets)).clip(max=len(rows) - 1):
        since = rows - rows[place]
        is_needed |= (since >= -_rows(_BEFORE_AN_ONSET)) & (since < _rows(_AFTER_AN_ONSET))
        is_needed[place + losses[place:].argmax()] = True
    starts = curve.epoch_starts()
    true_starts = starts[rows[starts] - rows[starts - 1] == 1]
    for edges in (true_starts, np.flatnonzero(curve.has_detail("rewind"))):
        for edge in edges[-_EDGES:]:
            is_needed[max(edge - _BEFORE_AN_EDGE, 0) : edge + 1] = True
    return is_needed
