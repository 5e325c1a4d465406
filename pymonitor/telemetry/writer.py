"""The thread that empties the ring into each output's queue. It does no I/O itself."""

import threading
import time
from collections.abc import Container, Mapping, Sequence
from queue import Empty, SimpleQueue

from pymonitor.telemetry.output import Complaints, Output
from pymonitor.telemetry.output_queue import OutputQueue, weight
from pymonitor.telemetry.ring import RingReader
from pymonitor.telemetry.tally import Tally
from pymonitor.telemetry.vitals import add_memory

# Each wake-up takes the GIL from the training thread, so records go in batches.
_SECONDS_BETWEEN_DRAINS = 0.1
DEFAULT_TIMEOUT = 10.0

_running: set["Writer"] = set()


class Writer:
    def __init__(
        self, outputs: Sequence[Output], complaints: Complaints, tally: Tally, ring: RingReader
    ) -> None:
        self._tally, self.ring = tally, ring
        self._queues = [OutputQueue(output, complaints) for output in outputs]
        # SimpleQueue, because a finalizer may put into it from any point of any thread.
        self._requests: SimpleQueue[threading.Event | None] = SimpleQueue()
        self._leftovers: Mapping[str, float] = {}
        self._next_step = 0
        self._deadline: float | None = None
        self._closed_in_time = False
        self._thread = threading.Thread(target=self._run, name="pymonitor: writer", daemon=True)
        _running.add(self)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self.ring.dropped + sum(queue.dropped for queue in self._queues)

    def make_room(self) -> None:
        if self.ring.is_filling_up() and self._requests.empty():
            # Steps can outrun the timer. This waits for decoding alone, never for an output.
            self._drain_now(time.monotonic() + 1)

    def flush(self, deadline: float, outputs: Container[Output] | None = None) -> bool:
        """Waits for these outputs, or for all."""
        queues = [queue for queue in self._queues if outputs is None or queue.output in outputs]
        return self._drain_now(deadline) and all(
            queue.wait_until_idle(deadline) for queue in queues
        )

    def wait_for_device(self, deadline: float) -> None:
        """For half the time left, and with no call to the device."""
        patience = (time.monotonic() + deadline) / 2
        while self.ring.awaits_device() and time.monotonic() < patience:
            time.sleep(0.01)

    def begin_close(self, deadline: float, leftovers: Mapping[str, float]) -> None:
        """Returns at once and takes no lock, so a finalizer may call it."""
        self._deadline, self._leftovers = deadline, leftovers
        self._requests.put(None)

    def finish_close(self, patience: float | None = None) -> bool:
        """Waits for a close that has begun, and returns whether every output finished in time."""
        if self._deadline is not None:
            # The thread gives up at the deadline, and then needs a moment to count what is left.
            remaining = max(0, self._deadline - time.monotonic()) + 0.5
            self._thread.join(remaining if patience is None else min(patience, remaining))
        return self._closed_in_time

    def _drain_now(self, deadline: float) -> bool:
        drained = threading.Event()
        self._requests.put(drained)
        return drained.wait(deadline - time.monotonic())

    def _run(self) -> None:
        while True:
            try:
                request = self._requests.get(timeout=_SECONDS_BETWEEN_DRAINS)
            except Empty:
                self._drain()
                continue
            if request is None:
                break
            self._drain()
            request.set()
        assert self._deadline is not None
        self.wait_for_device(self._deadline)  # an optimizer that was dropped has not
        self._drain()
        for queue in self._queues:
            queue.begin_close((self._next_step, self._leftovers) if self._leftovers else None)
        self._closed_in_time = all([queue.finish_close(self._deadline) for queue in self._queues])  # noqa: C419
        _running.discard(self)

    def _drain(self) -> None:
        if records := self.ring.take():
            self._next_step = records[-1].step + 1
            add_memory(records)
            self._tally.add(records)
            load = sum(map(weight, records))
            for queue in self._queues:
                queue.offer(records, load)


def wait_for_closing_writers(patience: float | None = None) -> None:
    for writer in tuple(_running):
        writer.finish_close(patience)


def forget_writers() -> None:
    """For a forked child, which inherits the objects but not their threads."""
    _running.clear()
