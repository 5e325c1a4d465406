"""The reading end of the record ring."""

from collections import deque

import torch

from pymonitor import _native
from pymonitor.records import Note, StepRecord, decode

_MIN_WORDS = 1 << 17
_FULL_RECORDS = 128


class RingReader:
    """The training thread calls `post`; one other thread calls `take`."""

    def __init__(self) -> None:
        # A ring that was outgrown stays until the reader has emptied it.
        self._rings: deque[_native.Ring] = deque([_allocate(_MIN_WORDS)])
        self._words = _MIN_WORDS
        self._notes: deque[Note] = deque()
        self._first_note = 0
        self._next_note = 0
        self._dropped_by_old_rings = 0

    @property
    def dropped(self) -> int:
        return self._dropped_by_old_rings + sum(ring.dropped for ring in tuple(self._rings))

    def is_filling_up(self) -> bool:
        return 2 * self._rings[-1].unread_words > self._words

    def post(self, note: Note) -> tuple[int, _native.Ring]:
        words = _FULL_RECORDS * (_native.RECORD_WORDS + 2 * len(note.names))
        if words > self._words:
            self._rings.append(_allocate(words))
            self._words = words
        self._notes.append(note)
        self._next_note += 1
        return self._next_note - 1, self._rings[-1]

    def take(self) -> list[StepRecord]:
        records: list[StepRecord] = []
        while True:
            is_outgrown = len(self._rings) > 1
            records += decode(self._rings[0].take(), self._find_note)
            if not is_outgrown:
                return records
            self._dropped_by_old_rings += self._rings.popleft().dropped

    def _find_note(self, note_id: int) -> Note:
        while self._first_note < note_id:
            self._notes.popleft()
            self._first_note += 1
        return self._notes[0]


def _allocate(words: int) -> _native.Ring:
    return _native.Ring(torch.zeros(words, dtype=torch.int64, device="cpu"))
