"""The reading end of the record ring."""

from collections.abc import Callable

import torch

from pymonitor import _native
from pymonitor.backends import cuda_kernels, devices
from pymonitor.backends.decoding import StepContext, decode
from pymonitor.records import StepRecord

_MIN_WORDS = 1 << 17
_FULL_RECORDS = 128
# In nanoseconds. A longer gap means that the backend moved to a device with another clock.
_LONGEST_STEP = 10**14


class RingReader:
    """The training thread calls `reserve` and `post`; one other thread calls `take`."""

    def __init__(self, make_room: Callable[[], Callable[[], None] | None]) -> None:
        """`make_room` is a weak reference to what has the other thread take the records."""
        self._make_room = make_room
        self.first_step = 0  # see Guard
        # Oldest first. A ring that was replaced stays until nothing more can arrive in it.
        self._rings: list[_native.Ring] = []
        self._newest: _native.Ring | None = None
        self._words = 0
        self._is_pinned = False
        self._contexts: dict[int, StepContext] = {}
        self._posted = self._taken = 0  # 0 is the context of a state that has decided nothing
        self._clock = 0
        self._captured_contexts: list[StepContext] = []
        self._dropped_by_old_rings = 0

    @property
    def dropped(self) -> int:
        return self._dropped_by_old_rings + sum(ring.dropped for ring in tuple(self._rings))

    def awaits_device(self) -> bool:
        return any(ring.finished < ring.issued for ring in self._rings)

    def reserve(self, tensors: int, extra_words: int, pinned: bool) -> _native.Ring:
        # Few records have more than the fingerprint's one word for each tensor.
        words = _FULL_RECORDS * (_native.RECORD_WORDS + 3 * tensors + extra_words)
        if self._newest is None or words > self._words or pinned > self._is_pinned:
            if pinned and devices.is_capturing():
                raise RuntimeError("pymonitor needs more memory: take one step before capturing")
            # With room to spare, so that one more metric does not need another.
            self._words, self._is_pinned = max(_MIN_WORDS, words + words // 4), pinned
            self._newest = (
                cuda_kernels.pinned_ring(self._words)
                if pinned
                else _native.Ring(torch.zeros(self._words, dtype=torch.int64, device=devices.HOST))
            )
            self._rings.append(self._newest)
        elif 2 * self._newest.unread_words > self._words and (make_room := self._make_room()):
            make_room()
        return self._newest

    def post(self, context: StepContext, captured: bool) -> int:
        if captured:
            self._captured_contexts.append(context)
            return -len(self._captured_contexts)
        self._posted += 1
        self._contexts[self._posted] = context
        return self._posted

    def take(self) -> list[StepRecord]:
        records: list[StepRecord] = []
        rings = tuple(self._rings)
        for ring in rings:
            is_complete = ring.finished >= ring.issued
            records += decode(ring.take(), self._find_context)
            if not is_complete:
                break
            if ring is not rings[-1] and not ring.is_captured:
                self._rings.remove(ring)
                self._dropped_by_old_rings += ring.dropped
        for record in records if self.first_step else ():
            # Nobody else has it yet, and a copy would take longer than decoding it did.
            object.__setattr__(record, "step", self.first_step + record.step)
        return records

    def _find_context(self, context_id: int, clock: int) -> StepContext:
        # The backend's clock, since on a device the host's would time only the launch.
        nanoseconds, self._clock = clock - self._clock, clock
        if context_id < 0:
            return self._captured_contexts[-context_id - 1]
        follows = context_id == self._taken + 1 > 1
        for dropped in () if follows else range(self._taken + 1, context_id):
            self._contexts.pop(dropped, None)
        self._taken = context_id
        context = self._contexts.pop(context_id)
        if context.facts and follows and 0 < nanoseconds < _LONGEST_STEP:
            context.facts.seconds = round(nanoseconds / 1000) / 1e6
        return context
