"""One of the program's optimizers, and the steps that it takes."""

import contextlib
import copy
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from pymonitor.backends import devices
from pymonitor.backends.scalars import Scalar, capture_scalar
from pymonitor.distributed.collectives import is_horovod
from pymonitor.guard.delegate import SCALER_ATTRIBUTES
from pymonitor.guard.eligibility import check_wrappable
from pymonitor.guard.halt import TrainingDiverged
from pymonitor.run.attendance import StepBarrier
from pymonitor.run.loaders import Fetched, Loaders, unknown_batch
from pymonitor.run.pending import PendingStep
from pymonitor.run.recording import ProgramsGuard, ProgramsRecorder
from pymonitor.run.runs import Runs
from pymonitor.run.unfinished import explain_unfinished


class Update:
    """The program's own call. It runs at most once, and what it raises is not our failure."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self.has_begun = self.has_ended = False
        self.result: Any = None

    def __call__(self) -> None:
        self.has_begun = True
        self.result = self._call()
        self.has_ended = True


class WatchedOptimizer:
    """The optimizer holds this, so that it goes when the program lets go of the optimizer."""

    def __init__(self, optimizer: Optimizer, runs: Runs) -> None:
        self.optimizer, self._runs = optimizer, runs
        self.pending = PendingStep(optimizer)
        self.thread: int | None = None  # of its latest step
        self.calls = 0
        self.is_loaded = bool(optimizer.state)  # as it is if it comes out of a pickle
        self.recorder: ProgramsRecorder | None = None
        self.is_active, self.guards = True, runs.options.guards
        self._outset = runs.prepare(self.pending.parameters)
        self._epoch: int | None = None
        self._attendance: StepBarrier | None = None
        self._is_loss_accounted_for = False
        # Pyro makes its optimizers after the first backward pass, which was therefore not seen.
        self._is_made_late = self._has_gradients()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # in case a subclass copies all of its attributes

    def check_kind(self) -> None:
        """Call it before the first step."""
        caught: list[warnings.WarningMessage] = []
        with contextlib.ExitStack() as stack:
            # The check warns of these, and the program's filters may raise. But any change to the
            # filters makes Python repeat the warnings that it has already shown.
            if any(param.dtype == torch.float16 for param in self.pending.parameters.tensors):
                caught = stack.enter_context(warnings.catch_warnings(record=True))
                warnings.simplefilter("always")
            try:
                check_wrappable(self.optimizer, None)
            except TypeError:
                if any(isinstance(part, Optimizer) for part in vars(self.optimizer).values()):
                    self.is_active = False  # such as SAM, whose inner optimizer takes the step
                elif self.guards:
                    self.guards = False
                    self._say("cannot guard {}, which takes several gradients for one step.")
        for warning in caught:
            self._runs.say(f"warns that {warning.message}")

    def step(self, update: Update | None, loaders: Loaders, has_overflowed: bool = False) -> None:
        """With no `update`, the step is only recorded."""
        self.calls, self.thread = self.calls + 1, threading.get_ident()
        try:
            if self.is_active and self._record(update, loaders, has_overflowed):
                return
        except Exception as error:
            is_the_programs = update is not None and update.has_begun and not update.has_ended
            if is_the_programs or isinstance(error, TrainingDiverged):
                raise
            self.give_up(error)
        finally:
            self.pending.end_step()
        if update and not update.has_begun:
            update()

    def look_at_unfinished_step(self, unused: list[Fetched], has_failed: bool) -> bool:
        """Call it at the end. `unused` is what no backward pass has followed. True on a finding."""
        pending, recorder, tracer = self.pending, self.recorder, self._runs.tracer()
        if not (pending.losses or unused or has_failed):
            return False
        if recorder and any(f.code == "nonfinite" for f in recorder.findings(reread=False)):
            return False  # the cause is older
        trace = tracer.conclude() if tracer else None
        fetched = [*pending.batches, *unused]
        finding = explain_unfinished(pending, fetched, trace, recorder, has_failed)
        if finding and recorder and recorder.guard.is_leader:
            recorder.diagnosis.report(finding)
        elif finding:
            self._runs.say(f"found nonfinite at step {finding.step}. {finding.message}")
        return finding is not None

    def give_up(self, error: Exception) -> None:
        self.is_active = False
        self.pending.clear()
        if self.recorder:
            self.recorder.guard.inner.unfuse_counters()
        verb = "guarding" if self.guards else "watching"
        self._say(f"is no longer {verb} {{}} ({type(error).__name__}: {error}). Training goes on.")

    def _record(self, update: Update | None, loaders: Loaders, has_overflowed: bool) -> bool:
        pending = self.pending
        if not (recorder := self.recorder or self._begin_run()):
            return False
        guard = recorder.guard
        if guard.backend.is_capturing():
            self._say("cannot see the steps of {} that are replayed from a CUDA graph.")
            return False
        self._check_attendance(guard)
        scaling: dict[str, Scalar] = {
            name: capture_scalar(value, name)
            for name in SCALER_ATTRIBUTES
            if (value := vars(self.optimizer).get(name)) is not None
        }
        if has_overflowed:
            scaling["found_inf"] = 1.0
        self._hand_over_batches(recorder, loaders)
        recorder.note_loss(pending.latest_loss)
        loss = self._loss(scaling.get("grad_scale", pending.loss_scale))
        guard.inner.update, guard.unclipped = update, pending.unclipped()
        try:
            guard.step(loss, scaling, recorder)
        finally:
            guard.inner.update = guard.unclipped = None
            recorder.tracker.before_fetch()
        self._runs.after_step(recorder)
        if self._attendance is None and guard.ranks.group is not None:
            self._attendance = StepBarrier.of(guard.ranks, self.guards)
        return True

    def _check_attendance(self, guard: ProgramsGuard) -> None:
        attendance = None if guard.ranks.group is None else self._attendance
        if not (attendance or guard.stages):
            return
        device = self.pending.parameters.device
        is_done = devices.current_stream(device).query if devices.is_cuda(device) else lambda: True
        if guard.stages and not guard.stages.are_together(self.pending.dropped, is_done):
            guard.stages = None
            self._say("no longer sees the ranks step as one pipeline, so each skips alone in {}.")
        if attendance is None or attendance.are_all_here(self.pending.dropped, is_done):
            return
        guard.leave_ranks()
        self._say(
            f"did not see every rank take step {guard.first_step + guard.steps} of {{}}. If the "
            "program lets a rank leave out a step that the others take, their weights differ from "
            "here on."
        )
        if self.pending.parameters.has_dtensors:
            raise RuntimeError("one rank cannot measure a sharded model")
        self._say("goes on with each rank's own loss, and no longer compares the ranks.")

    def _begin_run(self) -> ProgramsRecorder | None:
        if is_horovod(self.optimizer):
            raise NotImplementedError("under Horovod, wrap it in a MonitoredOptimizer")
        self.pending.parameters.refresh()
        self.recorder = self._runs.begin(
            self.optimizer, self.pending.parameters, self.guards, self._outset, self.is_loaded
        )
        self.is_active = self.recorder is not None
        self.guards = self.recorder is not None and self.recorder.guard.guards
        return self.recorder

    def _loss(self, scale: Scalar | None) -> Scalar | None:
        if (loss := self.pending.total_loss()) is not None:
            self._is_loss_accounted_for = True
            return loss if scale is None else loss / scale
        is_excused = self._is_loss_accounted_for or (self._is_made_late and self.calls == 1)
        if not is_excused and self._has_gradients():
            self._is_loss_accounted_for = True
            self._say(
                "cannot tell which tensor is the loss of {}, because its gradients did not come "
                "from backward() on a single number. It goes on with the gradients alone."
            )
        return None

    def _has_gradients(self) -> bool:
        return any(gradient is not None for gradient in self.pending.parameters.gradients())

    def _hand_over_batches(self, recorder: ProgramsRecorder, loaders: Loaders) -> None:
        tracker = recorder.tracker
        if not self.pending.losses:  # no backward pass has done this
            loaders.choose()
            self.pending.take_batches(loaders)
        if loaders.is_ambiguous:
            self._say(
                "cannot tell which loader trains {}, because several gave a batch for one step. It "
                "goes on, but cannot name the samples of such a step."
            )
        elif self._epoch is None and not self.pending.batches and recorder.guard.is_leader:
            self._runs.say(
                "cannot tell which loader trains, because it saw no batch come from "
                "torch.utils.data.DataLoader. It goes on, but cannot name samples."
            )
        is_busy = recorder.is_device_busy()
        # Rates and traces are recorded along with a batch, so every step gets one.
        for fetched in self.pending.batches or [unknown_batch(epoch=self._epoch or 0)]:
            if fetched.epoch != self._epoch:
                tracker.end_pass()
                tracker.begin_epoch(None)
                self._epoch = fetched.epoch
            tracker.add(copy.copy(fetched.batch), fetched.contents, 0 if is_busy else fetched.wait)
        tracker.tracer = self._runs.tracer()

    def _say(self, text: str) -> None:
        name = self.recorder and self.recorder.destinations.name
        kind = type(self.optimizer).__name__
        self._runs.say(text.replace("{}", f"{name} ({kind})" if name else kind, 1))
