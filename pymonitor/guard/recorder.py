"""Opens, flushes and closes the way from a guard's records to their outputs."""

import sys
import threading
import time
import weakref
from collections.abc import Mapping

from pymonitor.backends.scalars import Scalar, read_scalars
from pymonitor.events import Observers
from pymonitor.guard import shutdown
from pymonitor.guard.pending import Pending
from pymonitor.guard.settings import Settings
from pymonitor.guard.step import Guard
from pymonitor.messages import WarnOnce
from pymonitor.telemetry.alerts import Alerts
from pymonitor.telemetry.close_timeout import DEFAULT_TIMEOUT, CloseTimeout, deadline_after
from pymonitor.telemetry.output import Output, Sink
from pymonitor.telemetry.progress_stats import ProgressStats
from pymonitor.telemetry.ring import RingReader
from pymonitor.telemetry.threads import is_ours
from pymonitor.telemetry.writer import Writer


class Recorder:
    """Attributes:
    is_ready: Whether a step can write to `ring`.
    """

    ring: RingReader

    def __init__(self, guard: Guard, settings: Settings, observers: Observers) -> None:
        self._guard, self._settings, self._observers = guard, settings, observers
        self.stats = ProgressStats()
        self.writer: Writer | None = None
        self.is_ready = self._is_ending = False
        self.warnings, self._alerts = WarnOnce(), Alerts(settings.name)
        self._dropped_earlier = 0

    @property
    def dropped(self) -> int:
        return self._dropped_earlier + (self.writer.dropped if self.writer else 0)

    @dropped.setter
    def dropped(self, count: int) -> None:
        self._dropped_earlier += count - self.dropped

    def open(self, may_raise: bool = False) -> Writer:
        """Every rank feeds its sinks, but only the first of a group says what the guard did."""
        guard = self._guard
        outputs: list[Output] = [*map(Sink, self._settings.sinks)]
        if guard.is_leader and guard.enforces:
            outputs.append(self._alerts)
        for observer in self._observers:
            outputs += observer.open_outputs(may_raise)
        self.writer = writer = Writer(outputs, self.warnings, self.stats)
        self.ring, self.is_ready = writer.ring, not self._is_ending
        self.ring.first_step = guard.first_step
        self._finalizer = weakref.finalize(self, _abandon, writer, guard.pending)
        self._finalizer.atexit = False
        shutdown.register(self)
        shutdown.watch_sigterm()
        guard.prepare(self.ring)
        return writer

    def reopen_on_next_step(self) -> None:
        """For an output that has been added."""
        if self.writer:
            self.close(DEFAULT_TIMEOUT, may_raise=False)

    def wait_if_ending(self) -> None:
        if self._is_ending:  # SIGTERM has stopped the main thread, but this is another
            threading.Event().wait()

    def update_stats(self) -> None:
        """Brings `stats` up to the steps that are decided, waiting for no device or output."""
        if self.writer:
            self.writer.flush(deadline_after(1), outputs=())

    def wait_for_verdicts(self, deadline: float) -> bool:
        is_decided = self._guard.backend.wait(deadline)
        self._observers.tell("catch_up")
        return is_decided

    def flush(self, timeout: float | None) -> bool:
        if is_ours(threading.current_thread()):
            return False
        deadline = deadline_after(timeout)
        is_decided = self.wait_for_verdicts(deadline)
        in_time = self.writer is None or self.writer.flush(deadline)
        if is_decided:
            self._guard.raise_if_halted()
        return is_decided and in_time

    def finish_writing(self) -> None:
        """It makes no call to a device, since the wrapper may be another thread's."""
        if writer := self.writer:
            writer.wait_for_device(deadline := deadline_after(DEFAULT_TIMEOUT))
            if writer.flush(deadline, writer.own_outputs):
                self._observers.tell("flush")

    def close(self, timeout: float | None, may_raise: bool) -> bool:
        # Whoever has pressed Ctrl-C does not want to wait for a slow sink's whole backlog.
        limit = CloseTimeout(timeout, not isinstance(sys.exc_info()[1], KeyboardInterrupt))
        is_decided = in_time = self.wait_for_verdicts(limit.deadline)
        if self.writer and self._guard.backend.is_captured:
            # A graph can be replayed with no word to us, and its records need a reader.
            in_time &= self.writer.flush_for_close(limit)
        elif writer := self._begin_close(limit, is_decided):
            try:
                in_time &= writer.finish_close()
            finally:
                shutdown.unregister(self)  # only now, so that a SIGTERM can still end the wait
                self._dropped_earlier += writer.dropped
        if is_decided and may_raise:
            self._guard.raise_if_halted()
        return in_time

    def begin_last_close(self, timeout: CloseTimeout) -> None:
        try:
            # Half the time, so that a hung device leaves the outputs some.
            is_decided = self.wait_for_verdicts(timeout.deadline - DEFAULT_TIMEOUT / 2)
        except Exception:  # the device has failed, which the program has already heard of
            is_decided = False
        self._begin_close(timeout, is_decided)

    def save_records(self, deadline: float, is_final: bool) -> None:
        if (writer := self.writer) and is_final:
            self._is_ending, self.is_ready = True, False
            timeout = CloseTimeout(deadline - time.monotonic(), is_renewable=False)
            writer.begin_close(timeout, _on_host(self._guard.pending.metrics))
        elif writer:
            writer.wait_for_device(deadline)
            # The files take a moment. A slow sink must not hold up the program's own handler.
            writer.flush(min(deadline, deadline_after(1)))

    def forget_writer(self) -> Writer | None:
        """In a forked child, which has none of its threads."""
        self.warnings, self._alerts = WarnOnce(), Alerts(self._settings.name)
        shutdown.unregister(self)
        return self._take_writer()

    def _begin_close(self, timeout: CloseTimeout, may_read_device: bool) -> Writer | None:
        metrics = self._guard.pending.metrics
        if self.writer is None and not metrics:
            return None
        writer = self.writer or self.open()
        if may_read_device:
            metrics.update(zip(metrics, read_scalars(list(metrics.values())), strict=True))
        writer.begin_close(timeout, _on_host(metrics))
        metrics.clear()
        return self._take_writer()

    def _take_writer(self) -> Writer | None:
        writer, self.writer, self.is_ready = self.writer, None, False
        if writer:
            self._finalizer.detach()
            del self.ring
        return writer


def _on_host(metrics: Mapping[str, Scalar]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, float)}


def _abandon(writer: Writer, pending: Pending) -> None:
    # A finalizer can run on any thread, so it must not touch a device.
    writer.begin_close(CloseTimeout(DEFAULT_TIMEOUT), _on_host(pending.metrics))
