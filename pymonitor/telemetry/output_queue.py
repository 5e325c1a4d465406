"""One output's bounded queue and thread, so that a slow output holds up nothing else."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from pymonitor.messages import WarnOnce
from pymonitor.records import StepRecord, is_notable
from pymonitor.telemetry import threads
from pymonitor.telemetry.close_timeout import DEFAULT_TIMEOUT, CloseTimeout
from pymonitor.telemetry.output import Output, Sink

# The queue is bounded by the numbers it holds, since one record can carry thousands of norms.
# This is room for 50,000 ordinary records, in about 15 MB.
CAPACITY = 400_000
_COUNTED = 'Training goes on, and summary()["dropped"] counts the records missed.'


class OutputQueue:
    def __init__(self, output: Output, warnings: WarnOnce, on_progress: Callable[[], None]) -> None:
        self.dropped = 0
        self.output = output
        self._warnings, self._on_progress = warnings, on_progress
        self._changed = threading.Condition()
        self._queue: deque[StepRecord] = deque()
        self._load = 0
        self._may_hold_ordinary = False
        self._in_flight = 0
        self._leftovers: tuple[int, Mapping[str, float]] | None = None
        self._is_closing = self._has_overflowed = False
        self._closed = threading.Event()
        threads.start(output.name, self._run)

    def offer(self, records: Sequence[StepRecord], load: int) -> None:
        """Queues the records, whose total `weight` is `load`, or drops those that do not fit."""
        with self._changed:
            overflows = self._load + load > CAPACITY
            if overflows:
                for record in records:
                    self._squeeze_in(record)
            else:
                self._queue += records
                self._load += load
                self._may_hold_ordinary = True
            self._changed.notify_all()
        if overflows and self.dropped and not self._has_overflowed:
            self._has_overflowed = True
            message = f"pymonitor: {self.output.name} cannot keep up. {_COUNTED}"
            # On a thread of its own, since the log may be the very output that is stuck.
            threads.start("a warning", self._warn, "slow", message)

    def wait_until_idle(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self._queue or self._in_flight), seconds)

    def begin_close(self, leftovers: tuple[int, Mapping[str, float]] | None) -> None:
        with self._changed:
            self._leftovers, self._is_closing = leftovers, True
            self._changed.notify_all()

    def finish_close(self, timeout: CloseTimeout) -> bool:
        """Waits for the queue to empty. If time runs out, what is left counts as dropped."""
        explain_at = time.monotonic() + DEFAULT_TIMEOUT

        def wait(seconds: float) -> bool:
            if explain_at < time.monotonic() < timeout.deadline and self._queue:
                left = f"{self.output.name} to take {len(self._queue)} more records"
                self._warn("waiting", f"pymonitor is waiting for {left}. Ctrl-C gives up.")
            return self._closed.wait(seconds)

        if timeout.wait_for(wait):
            return True
        with self._changed:
            missed = len(self._queue) + self._in_flight
            self.dropped += missed
            self._queue.clear()
            self._in_flight = 0
        if missed:
            self._warn(
                "slow",
                f"pymonitor: {self.output.name} ran out of time and missed {missed} records.",
            )
        return False

    def _squeeze_in(self, record: StepRecord) -> None:
        if self._load + weight(record) > CAPACITY and is_notable(record):
            self._shed_ordinary()
        if self._queue and self._load + weight(record) > CAPACITY:
            self.dropped += 1
        else:
            self._queue.append(record)
            self._load += weight(record)
            self._may_hold_ordinary |= not is_notable(record)

    def _shed_ordinary(self) -> None:
        if self._may_hold_ordinary:
            notable = deque(filter(is_notable, self._queue))
            self.dropped += len(self._queue) - len(notable)
            self._queue, self._load = notable, sum(map(weight, notable))
            self._may_hold_ordinary = False

    def _run(self) -> None:
        while batch := self._next_batch():
            try:
                self.output.write(batch)
            except BaseException as error:  # even sys.exit() in a sink must not end this thread
                self._report(error)
                with self._changed:
                    self.dropped += self._in_flight
                    self._in_flight = 0
            else:  # a failure is no progress, since each may take as long as a request's timeout
                self._on_progress()
        try:
            try:
                if self._leftovers:
                    self.output.write_leftovers(*self._leftovers)
            finally:
                self.output.close()
        except Exception as error:
            self._report(error)
        finally:
            self._closed.set()

    def _next_batch(self) -> list[StepRecord]:
        with self._changed:
            self._in_flight = 0
            while not self._queue:
                self._changed.notify_all()
                if self._is_closing:
                    return []
                self._changed.wait()
            if len(self._queue) <= self.output.batch_size:
                batch, self._load = list(self._queue), 0
                self._queue.clear()
            else:
                batch = [self._queue.popleft() for _ in range(self.output.batch_size)]
                self._load -= sum(map(weight, batch))
            self._in_flight = len(batch)
            return batch

    def _report(self, error: BaseException) -> None:
        message = (
            f"pymonitor could not write to {self.output.name} "
            f"({type(error).__name__}: {error}). {_COUNTED}"
        )
        if isinstance(error, OSError) and not isinstance(self.output, Sink):
            # The files share a disk, and so its trouble.
            self._warnings.warn_once(error.errno, message)
        else:
            self._warn("error", message)

    def _warn(self, trouble: str, message: str) -> None:
        self._warnings.warn_once((id(self), trouble), message)


def weight(record: StepRecord) -> int:
    return 8 + len(record.grad_norms) + 2 * len(record.weight_norms) + len(record.metrics)
