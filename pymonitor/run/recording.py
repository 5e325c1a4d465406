"""A guard and a recorder for an optimizer whose update stays the program's own."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor.backends.measurement import Measurement, StepInputs
from pymonitor.backends.scalars import Scalar
from pymonitor.backends.verdict import Verdict
from pymonitor.checks.loop import LoopChecks
from pymonitor.diagnosis.filter import FindingFilter
from pymonitor.distributed.groups import GroupChoice
from pymonitor.distributed.ranks import Ranks
from pymonitor.formats.steps import saved_line
from pymonitor.guard.delegate import SCALER_ATTRIBUTES
from pymonitor.guard.recorder import Recorder
from pymonitor.guard.step import Guard, StepRecorder
from pymonitor.model.naming import named_modules
from pymonitor.model.running_stats import RunningStats
from pymonitor.model.table import MeasuredModel, TensorTable
from pymonitor.outputs.steps_file import append_lines
from pymonitor.policy import Policy
from pymonitor.records import EMPTY, FrozenDict, StepFacts, StepRecord
from pymonitor.run import resuming
from pymonitor.run.pending import Unclipped
from pymonitor.run.stages import Stages
from pymonitor.telemetry.alerts import Alerts
from pymonitor.telemetry.destinations import Destinations
from pymonitor.telemetry.output import Output
from pymonitor.telemetry.ring import RingReader
from pymonitor.telemetry.writer import Writer
from pymonitor.updaters.host import HostUpdater
from pymonitor.updaters.inner import InnerOptimizer

# It travels with the record as a metric does, since on a device reading it would be a wait.
_OVERFLOWED = "pymonitor.overflowed"
_ONLY_JUDGES = Policy(on_spike="log", max_consecutive_skips=None)


class ProgramsInner(InnerOptimizer):
    """`update` is the program's own call, for the step that is under way."""

    may_be_bypassed = False
    update: Callable[[], Any] | None = None
    _has_hook = False

    def find_patched(self) -> None:
        """A patch on the instance has run by the time that its class's `step` reaches us."""

    def step_fused(self, found_inf: Tensor | None, grad_scale: Tensor | None) -> None:
        if self.has_fused_counters and not self._has_hook:
            self._has_hook = True
            self.optimizer.register_state_dict_post_hook(lambda _, s: self.as_if_never_fused(s))
        super().step_fused(found_inf, grad_scale)

    def _call(self) -> Any:
        return self.update and self.update()


class ProgramsGuard(Guard):
    _inner_type = ProgramsInner
    inner: ProgramsInner
    unclipped: Unclipped | None = None
    stages: Stages | None = None

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module | None,
        group: GroupChoice,
        statistics: RunningStats | None,
    ) -> None:
        """It guards if it is given the running statistics, as saved before the first batch."""
        self.guards = statistics is not None
        self._model_type = functools.partial(_ProgramsModel, statistics)
        super().__init__(optimizer, model, Policy() if self.guards else _ONLY_JUDGES, group)

    def step(
        self, loss: Scalar | None, scaling: dict[str, Scalar], recorder: StepRecorder
    ) -> tuple[Verdict, Any]:
        self.weight_checks.sees_update = self.inner.update is not None
        if not self.guards:
            if "found_inf" in scaling:
                self.pending.metrics[_OVERFLOWED] = scaling["found_inf"]
            return super().step(loss, scaling, recorder)
        # The verdict takes the place of what a scaler has left for a fused optimizer.
        attributes = vars(self.optimizer)
        scalers = {name: attributes.pop(name) for name in SCALER_ATTRIBUTES if name in attributes}
        try:
            return super().step(loss, scaling, recorder)
        finally:
            attributes.update(scalers)

    def leave_ranks(self) -> None:
        """Goes on with no collective. The same rank still writes the files."""
        is_leader, self.ranks, self.process_group = self.is_leader, Ranks(), "local"
        self.ranks.is_leader = is_leader
        self._choose_for(self.backend.gradient_device)

    def _choose_for(self, device: torch.device | None) -> None:
        super()._choose_for(device)
        if not self.guards:
            self.updater = _Unenforced(self.inner, self.model.parameters)

    def _measure(self, tensors: TensorTable, inputs: StepInputs) -> Measurement:
        measured = super()._measure(tensors, inputs)
        if self.unclipped:
            # Clipping spreads a NaN and hides a spike. But a guard must judge what will be applied.
            self.unclipped.put_into(measured, with_norms=not self.guards)
        if self.stages:
            self.stages.add_up(measured)
        return measured


class _ProgramsModel(MeasuredModel):
    def __init__(self, statistics: RunningStats | None, *arguments: Any) -> None:
        self._statistics = statistics
        super().__init__(*arguments)

    def find_modules(self) -> None:
        if self._statistics is None:  # protecting a layer would leave a hook on it
            self.modules = named_modules(self.module)
        else:
            self.running_stats = self._statistics
            super().find_modules()


class _Unenforced(HostUpdater):
    def apply(self, verdict: Verdict, tensors: TensorTable) -> Any:
        return self._inner.step()


class ProgramsRecorder(Recorder):
    guard: ProgramsGuard
    is_resumed = False  # the program loaded the optimizer's state before its first step
    default_folder: Path | None = None  # the program's, if it was given no --log-dir

    def __init__(
        self,
        guard: ProgramsGuard,
        destinations: Destinations,
        was_training: bool,
        on_folder: Callable[["ProgramsRecorder"], None],
    ) -> None:
        """`was_training` is the model's mode when its optimizer was made."""
        self._ring_type = RingReader if guard.guards else _AsItHappened
        # A guard sees what the program has clipped, and the cure would be to edit the program.
        super().__init__(
            guard, destinations, FindingFilter(None, ["already_clipped"] * guard.guards)
        )
        self._checks = LoopChecks(self._checks.loop, self.listener.muted, was_training)
        self._on_folder = on_folder

    @property
    def next_step(self) -> int:
        return self.guard.first_step + self.guard.steps

    def note_saving(self) -> None:
        """The program is about to save the optimizer's state."""
        if self._writes_files and self._writer:
            state = resuming.fingerprint(self.guard.optimizer, self.guard.model.parameters)
            with contextlib.suppress(OSError):  # a full disk is reported by the outputs
                append_lines(self.folder, saved_line(state, self.next_step))

    def begin_step(self) -> tuple[RingReader, StepFacts | None]:
        ring, facts = super().begin_step()
        if not self.guard.guards:
            facts = (facts or StepFacts())._replace(unguarded=True)
        return ring, facts

    def _open(self, may_raise: bool = False) -> Writer:
        writer = super()._open(may_raise)
        self.diagnosis.rule_out_rereading()
        if not self.guard.is_leader:
            self.diagnosis.save_for_leader()
        return writer

    def _open_outputs(self, may_raise: bool) -> list[Output]:
        # Alerts tell what the guard did.
        outputs = super()._open_outputs(may_raise)
        return [o for o in outputs if self.guard.guards or not isinstance(o, Alerts)]

    def _settle_folder(self) -> None:
        guard, is_first = self.guard, not self._has_stepped
        super()._settle_folder()
        if is_first and self.is_resumed and not guard.first_step:
            guard.first_step = resuming.count_steps(guard.optimizer, guard.model.parameters)
        if is_first:
            (guard.first_step,) = guard.ranks.from_leader([guard.first_step])
        if self._writer:
            self._writer.ring.first_step = guard.first_step
        if self._writes_files:
            self._on_folder(self)

    def _find_run(self, home: Path) -> None:
        if self.is_resumed and not self._has_stepped:
            state = resuming.fingerprint(self.guard.optimizer, self.guard.model.parameters)
            if saved := resuming.find_saved(home, state):
                self.folder.identity, self.guard.first_step = saved
            elif folder := self.default_folder:
                self.guard.first_step = resuming.find_step_nearby(folder, home, state) or 0


class _AsItHappened(RingReader):
    """The rule has said what to skip, and nobody obeyed. Only a loss scaler skips here."""

    _is_spoiled = False

    def take(self) -> list[StepRecord]:
        return list(map(self._correct, super().take()))

    def _correct(self, record: StepRecord) -> StepRecord:
        if record.action == "apply" and not record.metrics:
            self._is_spoiled = False
            return record
        metrics = dict(record.metrics)
        is_skipped = bool(metrics.pop(_OVERFLOWED, 0))
        changes: dict[str, Any] = {"metrics": FrozenDict(metrics)}
        changes["action"] = "skip" if is_skipped else "apply"
        spoils = not (is_skipped or math.isfinite(record.grad_norm))
        if spoils and self._is_spoiled and record._facts:
            # The weights are NaN by now, so neither this batch nor any one tensor is to blame.
            facts = record._facts._replace(batches_id=0)
            changes.update(grad_norms=EMPTY, nonfinite=EMPTY, _facts=facts)
        self._is_spoiled = spoils
        return dataclasses.replace(record, **changes)
