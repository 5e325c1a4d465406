"""Gathers what `track` saw between two steps. Only the training thread calls it."""

from collections import deque
from typing import Any

from torch import Tensor

from pymonitor.backends.verdict import Verdict
from pymonitor.records import BatchFacts, StepFacts
from pymonitor.tracking.batches import SAMPLED_STEPS, Batch, Contents, Delivery

# The limits of each shelf: of the coming step's batches, those whose verdict is still on the
# device, the first few, and the bad ones.
MAX_BYTES = 256 * 2**20
# A tensor from a DataLoader worker holds a file descriptor, and the usual limit is 1024.
MAX_ARRAYS = 128
# However large they are. A device is usually a step behind, so fewer would lose every bad batch.
_MIN_BATCHES = 2
_MAX_BATCHES_A_STEP = 1024


class _Shelf:
    """Keeps the contents of its batches within the limits."""

    def __init__(self, keeps_oldest: bool = False) -> None:
        self.entries: deque[tuple[Batch, int, int]] = deque()
        self._keeps_oldest = keeps_oldest
        self._bytes = self._arrays = 0

    def add(self, batch: Batch) -> None:
        if contents := batch.contents:
            self.entries.append((batch, contents.bytes, len(contents.arrays)))
            self._bytes += contents.bytes
            self._arrays += len(contents.arrays)
        while self._arrays > MAX_ARRAYS or (
            self._bytes > MAX_BYTES and len(self.entries) > _MIN_BATCHES
        ):
            self._take(oldest=not self._keeps_oldest).contents = None

    def hand_on(self, batch: Batch) -> None:
        """Stops counting the batch, if it is still here. They leave in the order that they came."""
        if self.entries and self.entries[0][0] is batch:
            self._take(oldest=True)

    def release_seen(self) -> None:
        while self.entries and self.entries[0][0].is_seen:
            self._take(oldest=True).contents = None

    def _take(self, oldest: bool) -> Batch:
        batch, size, arrays = self.entries.popleft() if oldest else self.entries.pop()
        self._bytes -= size
        self._arrays -= arrays
        return batch


class BatchTracker:
    def __init__(self, deliveries: deque[Delivery]) -> None:
        self.epochs = 0  # begun
        self.saves_incidents = False
        self._deliveries = deliveries
        self._steps = 0
        self._latest: tuple[Contents | None, bool] | None = None
        self._shapes: list[tuple[int, ...]] = []
        self._has_new_shapes = True
        self._size = self._length = 0
        # Since the last step.
        self._coming: list[Batch] = []
        self._coming_shelf: _Shelf | None = None
        self._batches = self._samples = self._longest = 0
        self._wait = 0.0
        self._delivered: list[Batch] = []  # to the step that is under way
        self._queued: deque[tuple[Verdict, list[Batch], bool]] = deque()
        self._undecided = _Shelf()
        # The first tell the most.
        self._first, self._bad = _Shelf(keeps_oldest=True), _Shelf(keeps_oldest=True)

    def add(self, batch: Batch, shapes: list[tuple[int, ...]], wait: float) -> None:
        if shapes != self._shapes:
            self._shapes, self._has_new_shapes = shapes, True
            self._size = next(filter(None, shapes), (0,))[0]
            self._length = max([shape[1] for shape in shapes if len(shape) > 1], default=0)
        self._latest = batch.contents, batch.is_one_sample
        self._batches += 1
        self._wait += wait
        self._samples += 1 if batch.is_one_sample else self._size
        if self._length > self._longest:
            self._longest = self._length
        # A step's only batch is the program's own, so holding it costs nothing.
        if self._coming:
            self._accumulate(batch)
        else:
            self._coming.append(batch)

    def end_pass(self) -> None:
        self._latest = None

    def release_seen(self) -> None:
        self._first.release_seen()
        self._bad.release_seen()
        self._sort_decided()

    def deliver(self, groups: list[dict[str, Any]]) -> StepFacts | None:
        """Hands the coming step's batches to diagnosis, and returns what is known about them."""
        if self._delivered:  # a step that raised is worth a look
            self._sort(self._delivered, is_notable=True, is_early=False)
        if not (batches := self._coming):
            if not self._latest:
                self._delivered = []
                return None
            batches.append(Batch(self._latest[0], None, None, self._latest[1]))  # a further step
        facts = BatchFacts(
            epoch=self.epochs - 1,
            batches=self._batches,
            wait=int(self._wait * 1e6) / 1e6,
            lr=[r if type(r := group.get("lr")) is float else _on_host(r) for group in groups],
            samples=self._samples or None,
            length=self._longest or None,
            shapes=list(map(list, self._shapes[:8])) if self._has_new_shapes else None,
        )
        self._steps += 1
        self._deliveries.append(Delivery(self._steps, batches, self.saves_incidents))
        self._delivered, self._coming, self._coming_shelf = batches, [], None
        self._batches = self._samples = self._longest = 0
        self._wait, self._has_new_shapes = 0.0, False
        return StepFacts(facts, delivery=self._steps)

    def settle(self, verdict: Verdict) -> None:
        """Keeps the step's batches if it was notable, or until a device has said whether it was."""
        if not (batches := self._delivered):
            return
        self._delivered, is_early = [], self._steps <= SAMPLED_STEPS
        if self._queued or self._first.entries or self._bad.entries:
            self.release_seen()
        if not self._queued and (is_notable := verdict.is_notable) is not None:
            self._sort(batches, is_notable, is_early)
            return
        self._queued.append((verdict, batches, is_early))
        for batch in batches:
            self._undecided.add(batch)

    def _sort_decided(self) -> None:
        while self._queued and (is_notable := self._queued[0][0].is_notable) is not None:
            _, batches, is_early = self._queued.popleft()
            for batch in batches:
                self._undecided.hand_on(batch)
            self._sort(batches, is_notable, is_early)

    def _sort(self, batches: list[Batch], is_notable: bool, is_early: bool) -> None:
        for batch in batches:
            if (is_notable or is_early) and not batch.is_seen:
                (self._bad if is_notable else self._first).add(batch)
            else:
                batch.contents = None

    def _accumulate(self, batch: Batch) -> None:
        if self._coming_shelf is None:
            self._coming_shelf = _Shelf()
            self._coming_shelf.add(self._coming[0])
        self._coming_shelf.add(batch)
        self._coming.append(batch)
        del self._coming[:-_MAX_BATCHES_A_STEP]


def _on_host(rate: object) -> float | None:
    if isinstance(rate, Tensor):
        return rate.item() if rate.is_cpu and rate.numel() == 1 else None
    return float(rate) if isinstance(rate, int | float) else None
