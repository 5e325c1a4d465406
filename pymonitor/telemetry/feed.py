"""Gathers what `track` saw between two steps. Only the training thread calls it."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pymonitor.batches import SAMPLED_STEPS, Batch, Delivery
from pymonitor.records import Facts

# For each of two shelves: the latest batches, and those that diagnosis is known to need.
MAX_BYTES = 256 * 2**20
# A tensor from a DataLoader worker holds a file descriptor, and the usual limit is 1024.
MAX_ARRAYS = 128
_MAX_BATCHES_A_STEP = 1024


class _Shelf:
    """Keeps the contents of its batches within the limits."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Batch, int, int]] = deque()
        self._bytes = self._arrays = 0

    def push(self, batch: Batch) -> None:
        """Makes room by emptying the oldest."""
        self._append(batch)
        while self._is_overfull():
            self._remove(self._entries.popleft).contents = None

    def offer(self, batch: Batch) -> None:
        """Empties this one if there is no room, since the first bad batches tell the most."""
        self._append(batch)
        if self._is_overfull():
            self._remove(self._entries.pop).contents = None

    def forget(self, newest: list[Batch]) -> None:
        for batch in reversed(newest):
            if self._entries and self._entries[-1][0] is batch:
                self._remove(self._entries.pop)

    def release_seen(self) -> None:
        while self._entries and ((oldest := self._entries[0][0]).is_seen or not oldest.contents):
            self._remove(self._entries.popleft).contents = None

    def _append(self, batch: Batch) -> None:
        if contents := batch.contents:
            self._entries.append((batch, contents.bytes, len(contents.arrays)))
            self._bytes += contents.bytes
            self._arrays += len(contents.arrays)

    def _remove(self, pop: Callable[[], tuple[Batch, int, int]]) -> Batch:
        batch, size, arrays = pop()
        self._bytes -= size
        self._arrays -= arrays
        return batch

    def _is_overfull(self) -> bool:
        return self._bytes > MAX_BYTES or self._arrays > MAX_ARRAYS


class Feed:
    def __init__(self, deliveries: deque[Delivery]) -> None:
        self.epochs = 0  # begun
        self.saves_incidents = False
        self._deliveries = deliveries
        self._steps = 0
        self._latest: Batch | None = None
        self._coming: deque[Batch] = deque(maxlen=_MAX_BATCHES_A_STEP)
        self._shapes: list[tuple[int, ...]] = []
        self._logged_shapes: object = None
        self._batches = self._samples = self._length = 0
        self._wait = 0.0
        self._recent, self._needed = _Shelf(), _Shelf()

    def add(self, batch: Batch, shapes: list[tuple[int, ...]], wait: float) -> None:
        self._latest, self._shapes = batch, shapes
        self._coming.append(batch)
        self._batches += 1
        self._wait += wait
        if sized := next(filter(None, shapes), None):
            self._samples += 1 if batch.is_one_sample else sized[0]
            self._length = max(self._length, *(shape[1] for shape in shapes if shape[1:]), 0)
        self.release_seen()
        self._recent.push(batch)

    def release_seen(self) -> None:
        self._recent.release_seen()
        self._needed.release_seen()

    def end_pass(self) -> None:
        self._latest = None

    def deliver(self, groups: list[dict[str, Any]]) -> tuple[Facts | None, list[Batch]]:
        """Hands the coming step's batches to diagnosis, and returns them with the step's facts."""
        batches = list(self._coming)
        if not batches:
            if not (latest := self._latest):
                return None, batches
            # A further step on one batch.
            batches = [Batch(latest.contents, None, None, latest.is_one_sample)]
            self.release_seen()
            self._recent.push(batches[0])
        elif batches[-1] is (latest := self._latest):
            self._latest = Batch(latest.contents, None, None, latest.is_one_sample)
        facts: Facts = {
            "epoch": self.epochs - 1,
            "batches": self._batches,
            "wait": round(self._wait * 1e6) / 1e6,
            "lr": [_on_host(group.get("lr")) for group in groups],
        }
        if self._samples:
            facts["samples"] = self._samples
        if self._length:
            facts["length"] = self._length
        if self._shapes != self._logged_shapes:
            self._logged_shapes, facts["shapes"] = self._shapes, self._shapes[:8]
        self._deliveries.append(Delivery(facts, batches, self.saves_incidents))
        self._steps += 1
        self._reset()
        return facts, batches

    def settle(self, batches: list[Batch], is_notable: bool | None) -> None:
        """On a device the verdict is not known yet, so the batches stay while there is room."""
        if is_notable or self._steps <= SAMPLED_STEPS:
            self._recent.forget(batches)
            for batch in batches:
                self._needed.offer(batch)
        elif is_notable is not None:
            for batch in batches:
                batch.contents = None

    def _reset(self) -> None:
        self._coming.clear()
        self._batches = self._samples = self._length = 0
        self._wait = 0.0


def _on_host(rate: object) -> float | None:
    if isinstance(rate, Tensor):
        return rate.item() if rate.is_cpu and rate.numel() == 1 else None
    return float(rate) if isinstance(rate, int | float) else None
