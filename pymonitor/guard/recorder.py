"""Joins a guard to what `track` gathers, to the writer and to diagnosis."""

import contextlib
import math
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path

from pymonitor import _native
from pymonitor.backends.scalars import Scalar, read_scalars
from pymonitor.backends.verdict import Verdict
from pymonitor.capture.tracker import BatchTracker
from pymonitor.checks.loop import LoopChecks
from pymonitor.checks.loop.view import Loop
from pymonitor.diagnosis.filter import FindingFilter
from pymonitor.diagnosis.live import LiveDiagnosis
from pymonitor.distributed.collectives import job_rank
from pymonitor.formats import run_folders, steps
from pymonitor.guard import checkpoint, shutdown
from pymonitor.guard.pending import Pending
from pymonitor.guard.step import Guard
from pymonitor.outputs.progress_stats import ProgressStats
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.records import Finding, StepFacts
from pymonitor.rewind.guard import DivergenceWatch
from pymonitor.telemetry import vitals
from pymonitor.telemetry.alerts import Alerts
from pymonitor.telemetry.close_timeout import DEFAULT_TIMEOUT, CloseTimeout, deadline_after
from pymonitor.telemetry.destinations import Destinations, open_files
from pymonitor.telemetry.output import Output, Sink, WarnOnce, is_output_thread
from pymonitor.telemetry.ring import RingReader
from pymonitor.telemetry.writer import Writer, wait_for_writers_leaving
from pymonitor.tracing.trace import Tracer


class Recorder:
    _ring_type = RingReader

    def __init__(self, guard: Guard, destinations: Destinations, listener: FindingFilter) -> None:
        self.guard, self.destinations, self.listener = guard, destinations, listener
        self.tally, self.divergence = ProgressStats(), DivergenceWatch(guard)
        self._rewind: dict[str, int] | None = None  # to be marked on the coming step
        self._writer: Writer | None = None
        self.folder = RunFolder()
        self._writes_files = False
        self._has_stepped = self._is_ending = False
        self._dropped_earlier = 0
        self._begin_diagnosis()

    @property
    def dropped(self) -> int:
        return self._dropped_earlier + (self._writer.dropped if self._writer else 0)

    @property
    def job_rank(self) -> int:
        return job_rank(self.guard.optimizer)

    def is_device_busy(self) -> bool:
        return self.guard.backend.is_behind()

    def new_tracer(self, sharing: list["Recorder"]) -> Tracer:
        """One for all the optimizers of a loop, since one's loss may come from another's model."""
        models = (recorder.guard.model.module for recorder in sharing)
        return Tracer([model for model in models if model is not None])

    def start(self) -> None:
        """Opens the outputs now, unless only the first step can tell which are this rank's."""
        if self.guard.is_leader:
            self._open(may_raise=True)
            self.take_over_folder()
        else:
            self.guard.prepare(None)

    def take_over_folder(self) -> None:
        """A wrapper that this one replaces, as in a notebook, may never be closed.

        If it does step again, it finds its own run. See Note [A run finds its folder].
        """
        if not (self._writes_files and (home := self.folder.home)):
            return
        for other in shutdown.open_recorders():
            if other is not self and other._has_stepped and other.folder.is_at(home):
                other._finish_writing()
                other.folder.release()

    def note_loss(self, loss: object) -> None:
        """A loss of the coming step as the program gave it, perhaps with its graph, or `None`."""
        self._checks.note_loss(loss)

    def note_rewind(self, finding: Finding) -> None:
        self.diagnosis.report(finding)
        self._rewind = {key: finding.evidence[key] for key in ("from_step", "to_step", "kept")}

    def note_stop(self, finding: Finding) -> None:
        self.diagnosis.stop = finding

    def begin_step(self) -> tuple[RingReader, StepFacts | None]:
        writer, guard = self._writer or self._open(), self.guard
        if self._is_ending:  # SIGTERM has stopped the main thread, but this is another
            threading.Event().wait()
        writer.make_room()
        if not self.folder.is_settled:
            self._settle_folder()
        facts = self.tracker.deliver(guard.optimizer.param_groups)
        if guard.steps % vitals.INTERVAL == 0:
            facts = (facts or StepFacts())._replace(vitals=vitals.take_vitals(guard.model))
            shutdown.watch_sigterm()
        if self._rewind:
            facts, self._rewind = (facts or StepFacts())._replace(rewind=self._rewind), None
        self._checks.begin_step(guard.first_step + guard.steps)
        return writer.ring, facts

    def end_step(self, verdict: Verdict) -> None:
        self.tracker.settle(verdict)
        self._checks.end_step()

    def catch_up(self) -> None:
        """Brings the tally up to the steps that are decided, waiting for no device or output."""
        if self._writer:
            self._writer.flush(deadline_after(1), outputs=())

    def findings(self, reread: bool) -> list[Finding]:
        if is_output_thread():
            return self.diagnosis.findings(may_reread=False)
        self._wait_for_verdicts(math.inf)
        if self._writer:
            self._writer.flush(deadline_after(DEFAULT_TIMEOUT), [self.diagnosis])
        return self.diagnosis.findings(reread)

    def save(self) -> str:
        state, history = self.guard.backend.read_state(), self.divergence.save()
        shares = self.divergence.shares.kept
        saved = checkpoint.Saved(
            state, self.dropped, self.tracker.epochs, history, shares, self.folder.identity
        )
        return checkpoint.encode(saved)

    def load(self, saved: checkpoint.Saved | None) -> None:
        # Whatever resumed the optimizer has loaded the model too, and perhaps in place.
        self.guard.model.running_stats.accept_current()
        # Accelerate loads the state that it has just saved.
        if not saved:
            self.divergence.load(self.divergence.save(), self.divergence.shares.kept)
        elif checkpoint.encode(saved) != self.save():
            self._join_run(saved.identity)
            self.guard.load_state(saved.state)
            self.divergence.load(saved.rewind_history, saved.group_shares)
            self._dropped_earlier += saved.dropped - self.dropped
            self.tracker.epochs = saved.epochs

    def flush(self, timeout: float | None) -> bool:
        if is_output_thread():
            return False
        deadline = deadline_after(timeout)
        is_decided = self._wait_for_verdicts(deadline)
        in_time = self._writer is None or self._writer.flush(deadline)
        if is_decided:
            self.guard.raise_if_halted()
        return is_decided and in_time

    def close(self, timeout: float | None, may_raise: bool = True) -> bool:
        self.divergence.remove_hooks()
        self._checks.loop.remove_hooks()
        self.guard.model.running_stats.remove_hooks()
        # Whoever has pressed Ctrl-C does not want to wait for a slow sink's whole backlog.
        limit = CloseTimeout(timeout, not isinstance(sys.exc_info()[1], KeyboardInterrupt))
        is_decided = in_time = self._wait_for_verdicts(limit.deadline)
        if self._writer and self.guard.backend.is_captured:
            # A graph can be replayed with no word to us, and its records need a reader.
            in_time &= self._writer.flush_for_close(limit)
        elif writer := self._begin_close(limit, is_decided):
            try:
                in_time &= writer.finish_close()
            finally:
                shutdown.unregister(self)  # only now, so that a SIGTERM can still end the wait
                self._dropped_earlier += writer.dropped
        if is_decided and may_raise:
            self.guard.raise_if_halted()
        return in_time

    def begin_last_close(self, timeout: CloseTimeout) -> None:
        try:
            # Half the time, so that a hung device leaves the outputs some.
            is_decided = self._wait_for_verdicts(timeout.deadline - DEFAULT_TIMEOUT / 2)
        except Exception:  # the device has failed, which the program has already heard of
            is_decided = False
        self._begin_close(timeout, is_decided)

    def save_records(self, deadline: float, is_final: bool) -> None:
        if (writer := self._writer) and is_final:
            self._is_ending = True
            timeout = CloseTimeout(deadline - time.monotonic(), is_renewable=False)
            writer.begin_close(timeout, _on_host(self.guard.pending.metrics))
        elif writer:
            writer.wait_for_device(deadline)
            # The files take a moment. A slow sink must not hold up the program's own handler.
            writer.flush(min(deadline, deadline_after(1)))

    def forget_parent(self) -> object:
        inherited, epochs = (self.tracker, self.diagnosis, self._writer), self.tracker.epochs
        self.folder = RunFolder(self.folder.identity)
        self._forget_writer()
        shutdown.unregister(self)
        self._begin_diagnosis()  # the parent's thread may have held its lock
        self.tracker.epochs = epochs
        return inherited

    def _wait_for_verdicts(self, deadline: float) -> bool:
        is_decided = self.guard.backend.wait(deadline)
        self.tracker.catch_up()
        return is_decided

    def _finish_writing(self) -> None:
        """It makes no call to a device, since the wrapper may be another thread's."""
        if writer := self._writer:
            writer.wait_for_device(deadline := deadline_after(DEFAULT_TIMEOUT))
            if writer.flush(deadline, writer.own_outputs):
                self.diagnosis.findings(may_reread=False)  # which saves them

    def _join_run(self, identity: str | None) -> None:
        """A checkpoint that names no run leaves one that has begun as it is."""
        if not self._has_stepped:
            self.folder.resume(identity)
        elif identity and (identity != self.folder.identity or not self.folder.is_settled):
            self._finish_writing()
            if identity != self.folder.identity:
                self.diagnosis.forget_run()
                self._checks.loop.remove_hooks()
                self._begin_checks()
            self.folder.resume(identity)

    def _settle_folder(self) -> None:
        """It waits for a step, since until then a checkpoint may say which run this is."""
        folder, ranks = self.folder, self.guard.ranks
        if self._writes_files and folder.home:
            wait_for_writers_leaving(folder.home)
            self._find_run(folder.home)
            with contextlib.suppress(OSError):  # the outputs try again, and report it
                folder.claim()
        if not (self._has_stepped or ranks.group is None or self.guard.backend.is_capturing()):
            own = (folder.identity or "").encode().ljust(steps.IDENTITY_LENGTH)
            folder.identity = bytes(ranks.from_leader(own)).decode().strip() or folder.identity
            folder.is_shared = True
        self._has_stepped = folder.is_settled = True

    def _find_run(self, home: Path) -> None:
        """Gives an identity to a run whose checkpoint had none."""
        if self.folder.identity is None and self.guard.steps:
            losses = _native.GuardState(self.guard.backend.read_state()).losses
            kept = [losses.min, losses.max] if losses.count else []
            self.folder.identity = run_folders.find_without_identity(home, kept)

    def _open_outputs(self, may_raise: bool) -> list[Output]:
        """Every rank feeds its sinks, but only the first of a group logs and writes files."""
        outputs: list[Output] = [*map(Sink, self.destinations.sinks)]
        leader, self._writes_files = self.guard.ranks.leader, False
        self.folder.home = self.destinations.home(self.job_rank if leader is None else leader)
        if not self.guard.is_leader:
            return outputs
        outputs.append(self._alerts)
        try:
            if self.folder.home:
                outputs += open_files(self.folder, self.listener.muted)
                self._writes_files = True
        except OSError as error:
            trouble = f"cannot write to log_dir {self.folder.home}: {error}"
            if may_raise:
                raise type(error)(trouble) from error
            self._complaints.warn_once(
                "folder", f"pymonitor {trouble}. Training goes on without it."
            )
        return outputs

    def _open(self, may_raise: bool = False) -> Writer:
        outputs = self._open_outputs(may_raise)
        folder = self.folder if self._writes_files or not self.guard.is_leader else None
        self.diagnosis.settle_in(folder, self.guard.is_leader, self.job_rank)
        ring = self._ring_type()
        self._writer = Writer(
            [*outputs, self.diagnosis], self._complaints, self.tally, ring, self.folder
        )
        self._finalizer = weakref.finalize(self, _abandon, self._writer, self.guard.pending)
        self._finalizer.atexit = False
        shutdown.register(self)
        shutdown.watch_sigterm()
        self.guard.prepare(self._writer.ring)
        return self._writer

    def _begin_close(self, timeout: CloseTimeout, may_read_device: bool) -> Writer | None:
        metrics = self.guard.pending.metrics
        if self._writer is None and not metrics:
            return None
        writer = self._writer or self._open()
        if may_read_device:
            metrics.update(zip(metrics, read_scalars(list(metrics.values())), strict=True))
        writer.begin_close(timeout, _on_host(metrics))
        metrics.clear()
        self._forget_writer()
        return writer

    def _begin_diagnosis(self) -> None:
        self._complaints, self._alerts = WarnOnce(), Alerts(self.destinations.name)
        self.diagnosis = LiveDiagnosis(self.destinations.name, self.listener)
        self.tracker = BatchTracker(self.diagnosis.step_batches, not self.listener.is_off)
        self._begin_checks()

    def _begin_checks(self) -> None:
        loop = Loop(self.guard.optimizer, self.guard.model, self.diagnosis)
        self._checks = LoopChecks(loop, self.listener.muted)

    def _forget_writer(self) -> None:
        self._finalizer.detach()
        self._writer = None


def _on_host(metrics: Mapping[str, Scalar]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, float)}


def _abandon(writer: Writer, pending: Pending) -> None:
    # A finalizer can run on any thread, so it must not touch a device.
    writer.begin_close(CloseTimeout(DEFAULT_TIMEOUT), _on_host(pending.metrics))
