"""One step: measure, decide, enforce."""

import logging
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor import _native
from pymonitor.guard.enforce import scale_gradients
from pymonitor.guard.halt import explain_halt
from pymonitor.guard.host_judge import HostJudge
from pymonitor.guard.pending import Pending
from pymonitor.guard.roster import Roster
from pymonitor.guard.torch_internals import never_compiled, note_step_call
from pymonitor.policy import Policy, native_policy
from pymonitor.records import Note, StepRecord, decode_latest
from pymonitor.tensors import Scalar, view_all

_logger = logging.getLogger("pymonitor")


class Outbox(Protocol):
    def post(self, note: Note) -> tuple[int, _native.Ring]:
        """Keeps the note, and returns its id and a ring with room for the step's record."""


class Guard:
    def __init__(self, optimizer: Optimizer, model: nn.Module | None, policy: Policy) -> None:
        self._optimizer = optimizer
        self._policy = native_policy(policy)
        self._roster = Roster(optimizer, model)
        state = torch.zeros(_native.GUARD_STATE_WORDS, dtype=torch.int64, device="cpu")
        self._judge = HostJudge(state)
        self._latest_note: Note | None = None
        self._has_warned = False
        self.pending = Pending()
        self._roster.refresh()
        self.sync_free = all(param.is_cpu for param in self._roster.params)

    @never_compiled
    def step(self, loss: Scalar | None, outbox: Outbox) -> None:
        roster, judge, pending = self._roster, self._judge, self.pending
        roster.refresh()
        views = view_all([param.grad for param in roster.params], roster.describe_gradient)

        loss = pending.loss if loss is None else loss
        values = (loss, pending.tokens, *pending.metrics.values())
        on_device = [value for value in values if isinstance(value, Tensor)]
        read = iter(judge.measure(views, on_device))
        host_loss, tokens, *metrics = [next(read) if isinstance(v, Tensor) else v for v in values]
        self._note_waits(not views.on_host or bool(on_device))

        note = Note.of(roster.names, pending.metrics, metrics, tokens)
        skip, clip_coef, halted = judge.decide(self._policy, host_loss, *outbox.post(note))
        self._latest_note = note
        pending.clear()

        if skip:
            note_step_call(self._optimizer)
        else:
            if clip_coef < 1:
                scale_gradients(roster.params, views, clip_coef)
            self._optimizer.step()
        if halted:
            self._raise_halt()

    def state(self) -> _native.GuardState:
        return _native.GuardState(self._judge.state)

    def last_step(self) -> StepRecord | None:
        if self._latest_note is None:
            return None
        norms, nonfinite = self._judge.norms.tolist(), self._judge.nonfinite.tolist()
        return decode_latest(self.state().latest, self._latest_note, norms, nonfinite)

    def _note_waits(self, waits: bool) -> None:
        self.sync_free = not waits
        if waits and not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "pymonitor waits for the device once a step: it has no kernels for that device."
            )

    def _raise_halt(self) -> None:
        streak = self.state().streak
        _native.clear_halt(self._judge.state)
        weights = zip(self._roster.names, self._roster.params, strict=True)
        nonfinite_weight = next((name for name, p in weights if not p.isfinite().all()), None)
        raise explain_halt(streak, self._roster.names, nonfinite_weight)
