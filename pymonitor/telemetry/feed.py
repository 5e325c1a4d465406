"""Gathers what `track` saw between two steps. Only the training thread calls it."""

from collections import deque
from typing import Any

from torch import Tensor

from pymonitor.batches import SAMPLED_STEPS, Batch, Contents, Delivery
from pymonitor.records import Facts

# For each of three shelves: the coming step's batches, those whose verdict is still on the device,
# and those that diagnosis is known to need.
MAX_BYTES = 256 * 2**20
# A tensor from a DataLoader worker holds a file descriptor, and the usual limit is 1024.
MAX_ARRAYS = 128
_MAX_BATCHES_A_STEP = 1024


class _Shelf:
    """Keeps the contents of its batches within the limits."""

    def __init__(self) -> None:
        self.entries: deque[tuple[Batch, int, int]] = deque()
        self._bytes = self._arrays = 0

    def add(self, batch: Batch, keeps_oldest: bool = False) -> None:
        if contents := batch.contents:
            self.entries.append((batch, contents.bytes, len(contents.arrays)))
            self._bytes += contents.bytes
            self._arrays += len(contents.arrays)
        while self._bytes > MAX_BYTES or self._arrays > MAX_ARRAYS:
            self._empty(self.entries.pop() if keeps_oldest else self.entries.popleft())

    def release_seen(self) -> None:
        while self.entries and self.entries[0][0].is_seen:
            self._empty(self.entries.popleft())

    def _empty(self, entry: tuple[Batch, int, int]) -> None:
        batch, size, arrays = entry
        batch.contents = None
        self._bytes -= size
        self._arrays -= arrays


class Feed:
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
        self._unjudged, self._needed = _Shelf(), _Shelf()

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
        self._unjudged.release_seen()
        self._needed.release_seen()

    def deliver(self, groups: list[dict[str, Any]]) -> Delivery | None:
        """Hands the coming step's batches and facts to diagnosis."""
        if not (batches := self._coming):
            if not self._latest:
                return None
            batches.append(Batch(self._latest[0], None, None, self._latest[1]))  # a further step
        facts: Facts = {
            "epoch": self.epochs - 1,
            "batches": self._batches,
            "wait": int(self._wait * 1e6) / 1e6,
            "lr": [r if type(r := group.get("lr")) is float else _on_host(r) for group in groups],
        }
        if self._samples:
            facts["samples"] = self._samples
        if self._longest:
            facts["length"] = self._longest
        if self._has_new_shapes:
            facts["shapes"], self._has_new_shapes = list(map(list, self._shapes[:8])), False
        self._deliveries.append(delivery := Delivery(facts, batches, self.saves_incidents))
        self._steps += 1
        self._coming, self._coming_shelf = [], None
        self._batches = self._samples = self._longest = 0
        self._wait = 0.0
        return delivery

    def settle(self, batches: list[Batch], is_notable: bool | None) -> None:
        """On a device the verdict is not known yet, so the batches stay while there is room."""
        if self._needed.entries or self._unjudged.entries:
            self.release_seen()
        for batch in batches:
            if is_notable or self._steps <= SAMPLED_STEPS:
                self._needed.add(batch, keeps_oldest=True)  # the first bad batches tell the most
            elif is_notable is None:
                self._unjudged.add(batch)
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
