"""One step: measure, decide, enforce."""

import logging
import time
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor import _native, devices
from pymonitor.guard.device_judge import DeviceJudge
from pymonitor.guard.enforce import enforce_on_host
from pymonitor.guard.fused import FusedStep
from pymonitor.guard.halt import explain_halt
from pymonitor.guard.host_judge import HostJudge
from pymonitor.guard.judge import Judge
from pymonitor.guard.pending import Pending
from pymonitor.guard.roster import Roster
from pymonitor.guard.torch_internals import never_compiled, note_step_call
from pymonitor.policy import Policy, native_policy
from pymonitor.records import Note, StepRecord, decode_latest
from pymonitor.self_check import kernel_obstacle
from pymonitor.step import Step
from pymonitor.tensors import Scalar, view_all

_logger = logging.getLogger("pymonitor")


class Outbox(Protocol):
    def reserve(self, tensors: int, metrics: int, pinned: bool) -> _native.Ring:
        """A ring with room for records of this size."""

    def post(self, note: Note, captured: bool) -> int:
        """Keeps the note until its record arrives, or for good if captured, and returns its id."""


class Guard:
    def __init__(self, optimizer: Optimizer, model: nn.Module | None, policy: Policy) -> None:
        self._optimizer = optimizer
        self._policy = native_policy(policy)
        self._roster = Roster(optimizer, model)
        self._roster.refresh()
        state = torch.zeros(_native.GUARD_STATE_WORDS, dtype=torch.int64, device=devices.HOST)
        self._judge: Judge = HostJudge(state)
        self._latest: dict[int, tuple[Note, Tensor | None]] = {}
        self._captured: dict[int, tuple[Note, Tensor | None]] = {}
        self._has_warned = False
        self.fused = FusedStep(optimizer, self._roster)
        self.pending = Pending()
        self.sync_free = True

    def prepare(self, outbox: Outbox) -> None:
        """Does now what a first step could not do inside a graph capture."""
        places = {param.device for param in self._roster.params}
        obstacle = self._choose_judge(places.pop() if len(places) == 1 else None)
        if isinstance(judge := self._judge, DeviceJudge):
            obstacle = self.fused.obstacle(judge.device)
            with judge.make_current():
                outbox.reserve(len(self._roster.params), 0, True)
        self.sync_free = obstacle is None

    @never_compiled
    def step(self, loss: Scalar | None, outbox: Outbox) -> None:
        roster = self._roster
        roster.refresh()
        gradients = [param.grad for param in roster.params]
        views = view_all(gradients, roster.describe_gradient)
        obstacle = self._choose_judge(self._device_of(views))
        judge = self._judge
        with judge.make_current():
            if isinstance(judge, DeviceJudge):
                obstacle = self.fused.prepare(judge.device, gradients)
            if obstacle and judge.is_capturing():
                raise RuntimeError(f"this step cannot be captured in a graph, because {obstacle}")

            self._measure_and_decide(views, loss, outbox)

            if isinstance(judge, DeviceJudge) and not obstacle:
                self.sync_free = True
                self.fused.step(judge.found_inf, judge.grad_scale)
                halted = not judge.is_capturing() and judge.halted_earlier()
            else:
                self._report_waiting(obstacle)
                skip, clip_coef, halted = judge.read_verdict()
                if skip:
                    note_step_call(self._optimizer)
                else:
                    enforce_on_host(self._optimizer, self.fused, roster.params, views, clip_coef)
        if halted:
            self.raise_if_halted()

    def wait(self, deadline: float) -> bool:
        return self._judge.wait(deadline)

    def state(self) -> _native.GuardState:
        return _native.GuardState(self._judge.read_state())

    def last_step(self) -> StepRecord | None:
        state = self.state()
        kept = {**self._captured, **self._latest}.get(state.latest_note) if state.steps else None
        if kept is None:
            return None
        note, metrics = kept
        judge = self._judge
        values = [] if metrics is None else metrics.tolist()
        return decode_latest(
            state.latest, note, values, judge.norms.tolist(), judge.nonfinite.tolist()
        )

    def raise_if_halted(self) -> None:
        if not (state := self.state()).halted:
            return
        self._judge.clear_halt()
        weights = zip(self._roster.names, self._roster.params, strict=True)
        nonfinite_weight = next((name for name, p in weights if not p.isfinite().all()), None)
        raise explain_halt(state.streak, self._roster.names, nonfinite_weight)

    def _measure_and_decide(
        self, views: _native.TensorList, loss: Scalar | None, outbox: Outbox
    ) -> None:
        judge, pending = self._judge, self.pending
        scalars = (
            pending.loss if loss is None else loss,
            pending.tokens,
            *pending.metrics.values(),
        )
        loss, tokens, *values = judge.measure(views, scalars)
        note, metrics = Note.of(self._roster.names, pending.metrics, values, tokens)

        is_captured = judge.is_capturing()
        ring = outbox.reserve(len(views), len(note.deferred), isinstance(judge, DeviceJudge))
        note_id = outbox.post(note, is_captured)
        # A replayed step has no time of its own: the reader stamps it.
        now = 0 if is_captured else time.time()
        judge.decide(
            Step(self._policy, judge.norms, judge.nonfinite, loss, metrics, note_id, now), ring
        )
        if is_captured:
            self._captured[note_id] = note, metrics
        else:
            self._latest = {note_id: (note, metrics)}
        pending.clear()

    def _device_of(self, views: _native.TensorList) -> torch.device | None:
        """`None` for several."""
        if views.is_mixed:
            return None
        tensors: Sequence[Tensor] = self._roster.params if views.first is None else (views.first,)
        return tensors[0].device if tensors else devices.HOST

    def _choose_judge(self, device: torch.device | None) -> str | None:
        """Moves the state to where the gradients are judged, and returns why that takes a wait."""
        obstacle = None
        if device is None:
            obstacle = "the gradients are on several devices. Give each device its own optimizer"
        elif not devices.is_host(device) and not (obstacle := kernel_obstacle(device)):
            if not isinstance(self._judge, DeviceJudge) or self._judge.device != device:
                with devices.make_current(device):
                    if devices.is_capturing():
                        raise RuntimeError("the parameters moved: take one step before capturing")
                    self._judge = DeviceJudge(self._judge.read_state(), device)
            return None
        if not isinstance(self._judge, HostJudge):
            self._judge = HostJudge(self._judge.read_state())
        return obstacle

    def _report_waiting(self, obstacle: str | None) -> None:
        if not obstacle and isinstance(self._judge, HostJudge) and self._judge.has_read_a_device:
            obstacle = "the gradients are on the CPU, but a loss or metric is not"
        self.sync_free = obstacle is None
        if obstacle and not self._has_warned:
            self._has_warned = True
            _logger.warning("pymonitor waits for the device once a step, because %s.", obstacle)
