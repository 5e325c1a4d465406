"""The thread that empties the ring into each output's queue. It does no I/O itself."""

import threading
import time
import weakref
from collections.abc import Container, Mapping, Sequence
from queue import Empty, SimpleQueue

from pymonitor.messages import WarnOnce
from pymonitor.telemetry import threads
from pymonitor.telemetry.close_timeout import CloseTimeout
from pymonitor.telemetry.output import Output, Sink
from pymonitor.telemetry.output_queue import OutputQueue, weight
from pymonitor.telemetry.progress_stats import ProgressStats
from pymonitor.telemetry.ring import RingReader
from pymonitor.telemetry.vitals import add_memory

# Each wake-up takes the GIL from the training thread, so records go in batches.
_SECONDS_BETWEEN_DRAINS = 0.1
# The thread gives up at the deadline, and then needs a moment to count what is left.
_SECONDS_TO_GIVE_UP = 0.5
# After Ctrl-C, this is enough for the files, and too short to look like a hang.
_SECONDS_AFTER_AN_INTERRUPT = 1.0

_running: set["Writer"] = set()


class Writer:
    def __init__(self, outputs: Sequence[Output], warnings: WarnOnce, stats: ProgressStats) -> None:
        self._stats, self.ring = stats, RingReader(weakref.WeakMethod(self._make_room))
        self._queues = [OutputQueue(output, warnings, self._renew) for output in outputs]
        self.own_outputs = [output for output in outputs if not isinstance(output, Sink)]
        # SimpleQueue, because a finalizer may put into it from any point of any thread.
        self._requests: SimpleQueue[threading.Event | None] = SimpleQueue()
        self._leftovers: Mapping[str, float] = {}
        self._next_step = 0
        self._timeout: CloseTimeout | None = None  # of the latest close
        self._is_closing = self._closed_in_time = False
        self._closed, self._released = threading.Event(), threading.Event()
        _running.add(self)
        threads.start("writer", self._run)

    @property
    def dropped(self) -> int:
        return self.ring.dropped + sum(queue.dropped for queue in self._queues)

    def flush(self, deadline: float, outputs: Container[Output] | None = None) -> bool:
        """Waits for these outputs, or for all."""
        queues = [queue for queue in self._queues if outputs is None or queue.output in outputs]
        return self._drain_now(deadline) and all(
            queue.wait_until_idle(deadline - time.monotonic()) for queue in queues
        )

    def flush_for_close(self, timeout: CloseTimeout) -> bool:
        """Waits as a close does, but stays open."""
        self._timeout = timeout
        return self._drain_now(timeout.deadline) and all(
            timeout.wait_for(queue.wait_until_idle) for queue in self._queues
        )

    def wait_for_device(self, deadline: float) -> None:
        """For half the time left, and with no call to the device."""
        patience = (time.monotonic() + deadline) / 2
        while self.ring.awaits_device() and time.monotonic() < patience:
            time.sleep(0.01)

    def begin_close(self, timeout: CloseTimeout, leftovers: Mapping[str, float]) -> None:
        """Returns at once and takes no lock, so a finalizer may call it."""
        self._timeout, self._leftovers, self._is_closing = timeout, leftovers, True
        self._requests.put(None)

    def finish_close(self, patience: float | None = None) -> bool:
        """Waits for a close that has begun, and returns whether every output finished in time."""
        try:
            if self._is_closing and self._timeout:
                timeout = self._timeout if patience is None else CloseTimeout(patience)
                timeout.wait_for(self._closed.wait, _SECONDS_TO_GIVE_UP)
        except BaseException:  # such as Ctrl-C, after which the exit must not take up the wait
            end_closes_within(_SECONDS_AFTER_AN_INTERRUPT)
            raise
        return self._closed_in_time

    def wait_until_released(self) -> None:
        """For a close that has begun. It does not wait for a sink."""
        if self._timeout:
            self._timeout.wait_for(self._released.wait, _SECONDS_TO_GIVE_UP)

    def _make_room(self) -> None:
        if self._requests.empty():
            # Steps can outrun the timer. This waits for decoding alone, never for an output.
            self._drain_now(time.monotonic() + 1)

    def _renew(self) -> None:
        if self._timeout:
            self._timeout.renew()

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
        assert self._timeout is not None
        self.wait_for_device(self._timeout.deadline)  # an optimizer that was dropped has not
        self._drain()
        for queue in self._queues:
            queue.begin_close((self._next_step, self._leftovers) if self._leftovers else None)
        # The next run may be waiting for the folder, and need not wait for a sink.
        own = [queue for queue in self._queues if queue.output in self.own_outputs]
        in_time = [queue.finish_close(self._timeout) for queue in own]
        for output in self.own_outputs:
            if release := getattr(output, "release", None):
                release()
        self._released.set()
        in_time += [queue.finish_close(self._timeout) for queue in self._queues if queue not in own]
        self._closed_in_time = all(in_time)
        _running.discard(self)
        self._closed.set()

    def _drain(self) -> None:
        if records := self.ring.take():
            self._next_step = records[-1].step + 1
            add_memory(records)
            self._stats.add(records)
            load = sum(map(weight, records))
            for queue in self._queues:
                queue.offer(records, load)


def wait_for_closing_writers(patience: float | None = None) -> None:
    for writer in tuple(_running):
        writer.finish_close(patience)


def closing_writers() -> list[Writer]:
    return [writer for writer in tuple(_running) if writer._is_closing]


def end_closes_within(seconds: float) -> None:
    """Makes the writers that are closing give up by then, whatever progress they make."""
    for writer in tuple(_running):
        if writer._timeout:
            writer._timeout.end_within(seconds)


def forget_writers() -> None:
    """For a forked child, which inherits the objects but not their threads."""
    _running.clear()
