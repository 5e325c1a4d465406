"""A guard and a recorder for an optimizer whose update stays the program's own."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pymonitor.backends.measurement import Measurement, StepInputs
from pymonitor.backends.scalars import Scalar
from pymonitor.backends.verdict import Verdict
from pymonitor.diagnosis.listener import Listener
from pymonitor.diagnosis.loop import LoopChecks
from pymonitor.distributed.groups import GroupChoice
from pymonitor.distributed.ranks import Ranks
from pymonitor.guard.recorder import Recorder
from pymonitor.guard.step import Guard, StepRecorder
from pymonitor.model.naming import named_modules
from pymonitor.model.running_stats import RunningStats
from pymonitor.model.table import MeasuredModel, TensorTable
from pymonitor.policy import Policy
from pymonitor.records import EMPTY, FrozenDict, StepFacts, StepRecord
from pymonitor.telemetry.alerts import Alerts
from pymonitor.telemetry.destinations import Destinations
from pymonitor.telemetry.output import Output
from pymonitor.telemetry.ring import RingReader
from pymonitor.telemetry.tally import Tally
from pymonitor.telemetry.writer import Writer
from pymonitor.updaters.host import HostUpdater
from pymonitor.watch.other_ranks import folder_of_rank
from pymonitor.watch.pending import Unclipped

# It travels with the record as a metric does, since on a device reading it would be a wait.
_OVERFLOWED = "pymonitor.overflowed"
_ONLY_JUDGES = Policy(on_spike="log", max_consecutive_skips=None)


class ProgramsGuard(Guard):
    """Attributes:
    update: The program's own call, for the step that is under way.
    loss_scale: What that call will divide the gradients by, as a fused optimizer does.
    """

    update: Callable[[], Any] | None = None
    loss_scale: Scalar = 1.0
    unclipped: Unclipped | None = None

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
        self.loss_scale = scaling.get("grad_scale", 1.0)
        self.weight_checks.sees_update = self.update is not None
        if "found_inf" in scaling and not self.guards:
            self.pending.metrics[_OVERFLOWED] = scaling["found_inf"]
        return super().step(loss, scaling, recorder)

    def leave_ranks(self) -> None:
        """Goes on with no collective. The same rank still writes the files."""
        is_leader, self.ranks, self.process_group = self.is_leader, Ranks(), "local"
        self.ranks.is_leader = is_leader
        self._choose_for(self.backend.gradient_device)

    def _choose_for(self, device: torch.device | None) -> None:
        super()._choose_for(device)
        self.updater = _ProgramsUpdater(self)

    def _measure(self, tensors: TensorTable, inputs: StepInputs) -> Measurement:
        measured = super()._measure(tensors, inputs)
        if self.unclipped:
            # Clipping spreads a NaN and hides a spike. But a guard must judge what will be applied.
            self.unclipped.put_into(measured, with_norms=not self.guards)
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


class _ProgramsUpdater(HostUpdater):
    def __init__(self, guard: ProgramsGuard) -> None:
        super().__init__(guard.inner, guard.model.parameters)
        self._guard = guard

    def apply(self, verdict: Verdict, tensors: TensorTable) -> Any:
        guard = self._guard
        if guard.guards:
            return super().apply(verdict, tensors)
        return guard.update and guard.update()

    def _update(self, tensors: TensorTable, divisor: float) -> Any:
        guard = self._guard
        if divisor != (scale := float(guard.loss_scale)):
            self._scale_gradients(tensors, scale / divisor)
        return guard.update and guard.update()


class ProgramsRecorder(Recorder):
    guard: ProgramsGuard

    def __init__(
        self,
        guard: ProgramsGuard,
        destinations: Destinations,
        was_training: bool,
        on_folder: Callable[[Path, Tally], None],
    ) -> None:
        """`was_training` is the model's mode when its optimizer was made."""
        self._ring_type = RingReader if guard.guards else _AsItHappened
        # A guard sees what the program has clipped, and the cure would be to edit the program.
        super().__init__(guard, destinations, Listener(None, ["already_clipped"] * guard.guards))
        self._checks = LoopChecks(self._checks.loop, self.listener.muted, was_training)
        self._on_folder = on_folder

    def begin_step(self) -> tuple[RingReader, StepFacts | None]:
        ring, facts = super().begin_step()
        if not self.guard.guards:
            facts = (facts or StepFacts())._replace(unguarded=True)
        return ring, facts

    def _open(self, may_raise: bool = False) -> Writer:
        writer = super()._open(may_raise)
        self.diagnosis.rule_out_rereading()
        if (folder := self.destinations.folder) and not self.guard.is_leader:
            self.diagnosis.save_in(folder_of_rank(folder, self.job_rank))
        return writer

    def _open_outputs(self, may_raise: bool) -> tuple[list[Output], Path | None]:
        outputs, folder = super()._open_outputs(may_raise)
        if folder and self.guard.is_leader:
            self._on_folder(folder, self.tally)
        # Alerts tell what the guard did.
        return [o for o in outputs if self.guard.guards or not isinstance(o, Alerts)], folder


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
            facts = record._facts._replace(delivery=0)
            changes.update(param_norms=EMPTY, nonfinite=EMPTY, _facts=facts)
        self._is_spoiled = spoils
        return dataclasses.replace(record, **changes)
