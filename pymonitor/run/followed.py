"""Gives an optimizer's steps the losses and the batches that were seen going into them."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pymonitor.backends import devices
from pymonitor.backends.measurement import StepInputs
from pymonitor.backends.scalars import Scalar
from pymonitor.backends.verdict import Verdict
from pymonitor.capture import in_hand
from pymonitor.capture.passes import unseen_batch
from pymonitor.capture.tracker import BatchTracker
from pymonitor.diagnosis.observer import Diagnosis
from pymonitor.events import Observer
from pymonitor.guard.monitor import Monitor
from pymonitor.model.parameters import Parameters
from pymonitor.run.loaders import Loaders
from pymonitor.run.pending import GradientStats, PendingStep
from pymonitor.run.runs import Runs
from pymonitor.run.unfinished import UnfinishedStep


class FollowedOptimizer(Observer):
    """It serves a bare optimizer and a wrapper of the program's own alike.

    Attributes:
        reference: A weak one to the program's optimizer or wrapper.
        thread: That of its latest step.
    """

    activity = "giving the steps their losses and batches"

    def __init__(
        self,
        optimizer: Any,
        reference: Callable[[], object],
        runs: Runs,
        get_loaders: Callable[[], Loaders],
        on_drop: Callable[["FollowedOptimizer"], None],
        pending: PendingStep | None = None,
    ) -> None:
        self._on_drop: Callable[[FollowedOptimizer], None] | None = None
        self.optimizer, self._runs, self._get_loaders = optimizer, runs, get_loaders
        self.reference = reference
        self.pending = pending or PendingStep(Parameters(optimizer))
        self.thread: int | None = None
        self.is_active, self.has_seen_loader = True, False
        self._monitor: Monitor | None = None
        self._named = self.pending.parameters
        self._diagnosis: Any = None
        self._pass_number: int | None = None
        self._next_step, self._is_leader, self._steps_before = 0, True, runs.steps
        self._on_drop, self._pid, self._first_thread = on_drop, os.getpid(), threading.get_ident()

    def __del__(self) -> None:
        # The collector may run on a thread of ours or in a worker, which must not touch a device.
        is_here = threading.get_ident() == (self.thread or self._first_thread)
        if self._on_drop and self.is_active and is_here and os.getpid() == self._pid:
            self._on_drop(self)

    def attach(self, monitor: Monitor) -> None:
        self._monitor, self._named = weakref.proxy(monitor), monitor.guard.model.parameters
        monitor.observers.insert(0, self)
        monitor.plug_in("batches")
        self._get_loaders().validation.add_monitor(self._monitor)
        if diagnosis := monitor.observers.find(Diagnosis):
            self._diagnosis = diagnosis.live

    def detach(self) -> None:
        self.is_active = False
        with contextlib.suppress(ReferenceError):  # it has been dropped
            if self._monitor and self in self._monitor.observers:
                self._monitor.observers.remove(self)
                if (tracker := self._monitor.plug_in("batches")).tracer is self._runs.tracer():
                    tracker.tracer = None

    @property
    def is_about_to_begin(self) -> bool:
        """Whether it was made after the latest step of any optimizer, and has no folder yet."""
        return self._monitor is None and self._steps_before == self._runs.steps

    def note_backward(self, loss: object) -> None:
        """Its loss has been added. The graph is not kept, so the loop's checks see it now."""
        self.pending.take_batches(self._get_loaders())
        if self._monitor and self._monitor.guard.inner.is_inside_step:
            self._monitor.observers.tell("on_loss", loss)

    def unscaled_loss(self, grad_scale: Scalar | None) -> Scalar | None:
        loss, scale = self.pending.total, self.pending.loss_scale
        scale = grad_scale if scale is None else scale
        return loss if loss is None or scale is None else loss / scale

    def before_step(self, step: StepInputs) -> None:
        assert self._monitor is not None
        self.thread, self._next_step = threading.get_ident(), step.number + 1
        self._is_leader = self._monitor.guard.is_leader
        if step.loss is None:
            # A wrapper must decide as it would without us, so this is only for its records.
            step.found_loss = self.unscaled_loss(step.grad_scale)
        tracker: BatchTracker = self._monitor.plug_in("batches")
        if not tracker.has_own_loader:
            self._hand_over_batches(tracker)
        tracker.tracer = tracker.tracer or self._runs.tracer()

    def after_step(self, step: StepInputs, verdict: Verdict) -> None:
        self.pending.end_step()
        (loaders := self._get_loaders()).after_step()
        loaders.validation.latest = self._monitor
        self._runs.after_step(self)

    def close(self) -> None:
        self._get_loaders().validation.conclude()

    def on_error(self, error: BaseException) -> None:
        self.pending.end_step()

    def facts_of_crash(self, error: BaseException) -> dict[str, Any]:
        assert self._monitor is not None
        tracker: BatchTracker = self._monitor.plug_in("batches")
        if batches := (loaders := self._get_loaders()).validation.batches_in_progress():
            return {"validation_batches": batches} | in_hand.describe(error, [], 0)
        if tracker.has_own_loader:
            return {}
        fetched = loaders.unused() or self.pending.batches[-1:]
        return in_hand.describe(error, [each.batch for each in fetched], tracker.most_bytes)

    def unfinished_step(self) -> UnfinishedStep:
        """It keeps no parameter alive, and waits for no device."""
        pending = self.pending
        # A scaler's overflows are routine, and a graph would repeat the kernels for ever.
        has_gradients = pending.passes and not (pending.has_scaler or devices.is_any_capturing())
        return UnfinishedStep(
            number=self._next_step,
            has_had_backward=bool(pending.passes),
            loss=pending.total,
            batches=pending.batches,
            gradients=GradientStats.of(self._named) if has_gradients else None,
            names=self._named.names,
            diagnosis=self._diagnosis if self._next_step else None,
            is_leader=self._is_leader,
        )

    def _hand_over_batches(self, tracker: BatchTracker) -> None:
        pending, loaders = self.pending, self._get_loaders()
        if not pending.passes:  # no backward pass has done this
            loaders.choose()
            pending.take_batches(loaders)
        self.has_seen_loader |= bool(pending.batches)
        batches = pending.batches
        if not batches and (self.has_seen_loader or self._runs.tracer()):
            batches = [unseen_batch(self._pass_number or 0)]  # a trace goes with a step's batches
        for fetched in batches:
            if fetched.pass_number != self._pass_number:
                tracker.end_pass()
                tracker.begin_epoch(None)
                self._pass_number = fetched.pass_number
            tracker.add(fetched, is_shared=True)
        tracker.forget_latest()
