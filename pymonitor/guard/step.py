"""One step: measure, add up, decide, enforce."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from pymonitor import _native
from pymonitor.backends import devices
from pymonitor.backends.base import Backend, RecordRing
from pymonitor.backends.cpu import CpuBackend
from pymonitor.backends.measurement import Measurement, StepInputs
from pymonitor.backends.scalars import Scalar
from pymonitor.backends.self_check import choose_backend, is_news
from pymonitor.backends.verdict import Verdict
from pymonitor.distributed import groups
from pymonitor.distributed.collectives import job_rank
from pymonitor.distributed.ranks import Ranks, find_ranks
from pymonitor.guard.eligibility import check_disjoint
from pymonitor.guard.halt import explain_halt
from pymonitor.guard.pending import Pending
from pymonitor.guard.sgd import add_sgd_rates
from pymonitor.guard.weight_checks import WeightChecks
from pymonitor.messages import say
from pymonitor.model import shards
from pymonitor.model.naming import Model
from pymonitor.model.optimizer_list import members_of
from pymonitor.model.table import MeasuredModel, TensorTable
from pymonitor.policy import Policy
from pymonitor.records import StepFacts
from pymonitor.updaters.choice import Updater, choose_updater
from pymonitor.updaters.inner import InnerOptimizer


class StepRecorder(Protocol):
    def begin_step(self) -> tuple[RecordRing, StepFacts | None]: ...
    def end_step(self, verdict: Verdict) -> None: ...


class Guard:
    _model_type: Callable[[Optimizer, Model | None], MeasuredModel] = MeasuredModel
    _inner_type = InnerOptimizer

    def __init__(
        self, optimizer: Optimizer, model: Model | None, policy: Policy, group: groups.GroupChoice
    ) -> None:
        groups.check_choice(group)
        self.optimizer, self.policy, self.process_group = optimizer, policy, group
        self.inner = self._inner_type(optimizer)
        self.model = self._model_type(optimizer, model)
        self.weight_checks = WeightChecks(optimizer, self.model.parameters)
        self.pending = Pending(policy)
        self.steps = 0  # as the host counts them, which leaves out replays of a graph
        self.first_step = 0  # the number of the first, if the program took some without us
        # The ranks are found on the first step, since trainers wrap and shard models late.
        self.ranks, self._has_found_ranks = Ranks(), False
        state = torch.zeros(_native.GUARD_STATE_WORDS, dtype=torch.int64, device=devices.HOST)
        self.backend: Backend = CpuBackend(state, devices.HOST)
        self._choose_for(devices.HOST)
        self._has_warned = False

    def step(
        self, loss: Scalar | None, scaling: dict[str, Scalar], recorder: StepRecorder
    ) -> tuple[Verdict, Any]:
        """Returns the verdict, and what the optimizer's own `step` returned."""
        self.follow_parameters()
        ring, facts = recorder.begin_step()
        inputs = self.pending.inputs(loss, scaling, facts)
        tensors = self._gather(inputs)
        with self.backend.make_current():
            measured = self._measure(tensors, inputs)
            self.weight_checks.begin(self.steps, measured, tensors, self.backend, self.ranks)
            measured = self.ranks.add_up(measured, self.backend)
            verdict = self.backend.decide(measured, ring)
            self.steps += 1
            self.pending.clear()
            try:
                self.model.running_stats.keep_or_restore(verdict)
                result = self.updater.apply(verdict, tensors)
            finally:
                self.weight_checks.finish(measured, self.backend)
        recorder.end_step(verdict)
        self._conclude(verdict)
        return verdict, result

    def prepare(self, ring: RecordRing | None) -> None:
        """Does now what a first step could not do inside a graph capture."""
        params = self.model.parameters.tensors
        places = {param.device for param in params}
        self._choose_for(places.pop() if len(places) == 1 else None)
        if ring and self.backend.decides_on_device:
            with self.backend.make_current():
                ring.reserve(len(params), 0, True)

    @property
    def obstacle(self) -> str | None:
        """Why a step waits for a device."""
        return self.backend.obstacle or self.updater.obstacle

    @property
    def is_leader(self) -> bool:
        """Whether this rank speaks for its group."""
        if self._has_found_ranks:
            return self.ranks.is_leader
        return self.process_group == "local" or job_rank(self.optimizer) == 0

    def load_state(self, state: torch.Tensor) -> None:
        self.backend.write_state(state)
        self.steps = _native.GuardState(state).steps
        self.pending.clear()

    def go_on_from(self, backend: Backend, steps: int) -> None:
        """Takes over an earlier guard's history where it lies, so that nothing is read."""
        self.backend, self.steps = backend, steps

    def raise_if_halted(self, may_communicate: bool = False) -> None:
        if not (halted := _native.GuardState(state := self.backend.read_state())).halted:
            return
        # Otherwise one rank could catch this and go on while the others are still halted.
        if may_communicate or self.ranks.group is None:
            _native.clear_halt(state)
            self.backend.write_state(state)
        parameters = self.model.parameters
        broken = [not shards.local(param).isfinite().all() for param in parameters.tensors]
        if may_communicate:
            broken = self.ranks.on_any_rank(broken)
        weight = parameters.names[broken.index(True)] if any(broken) else None
        layers, rewinds = self.model.running_stats.names, self.policy.on_divergence == "rewind"
        raise explain_halt(
            halted.streak, self.first_step, parameters.names, layers, weight, rewinds
        )

    def follow_parameters(self) -> None:
        if self.model.parameters.refresh() or not self._has_found_ranks:
            self._has_found_ranks = False  # until the search has raised nothing
            check_disjoint(members_of(self.optimizer), self.model.module)
            self.model.find_modules()
            self.ranks = find_ranks(self.ranks, self.optimizer, self.model, self.process_group)
            self._has_found_ranks = True
            self._choose_for(self.backend.gradient_device)

    def _choose_for(self, device: torch.device | None) -> None:
        self.backend = backend = choose_backend(self.backend, device)
        self.updater: Updater = choose_updater(
            self.inner, self.model.parameters, backend, self.ranks.obstacle(backend.device)
        )
        # Another rank's verdict may stay on its device, and all must raise on the same step.
        self._may_halt_at_once = self.ranks.group is None or device == devices.HOST

    def _gather(self, inputs: StepInputs) -> TensorTable:
        """Also completes the inputs, and chooses anew if the gradients have moved."""
        self.inner.finish_reducing()
        inputs.is_captured = self.backend.is_capturing()
        if self.policy.on_spike != "log" or self.policy.max_norm == "auto":
            add_sgd_rates(self.optimizer, inputs)
        has_graph = inputs.is_captured or self.backend.is_captured  # whose replays we cannot count
        may_be_due = has_graph or _native.weights_are_due(self.steps)
        tensors = self.model.tensors(with_weights=inputs.lowest_rate is not None and may_be_due)
        if tensors.device != self.backend.gradient_device:
            self._choose_for(tensors.device)
            inputs.is_captured = self.backend.is_capturing()
        if inputs.is_captured and (
            obstacle := self.backend.obstacle or self.updater.capture_obstacle(tensors)
        ):
            raise RuntimeError(f"this step cannot be captured in a graph, because {obstacle}")
        self.pending.check_capture(inputs.is_captured)
        return tensors

    def _measure(self, tensors: TensorTable, inputs: StepInputs) -> Measurement:
        return self.backend.measure(tensors, inputs)

    def _conclude(self, verdict: Verdict) -> None:
        if not self._has_warned and (obstacle := self.obstacle):
            self._has_warned = True
            if is_news(obstacle):
                say(f"pymonitor waits for the device once a step, because {obstacle}.")
        if self.backend.has_halted(verdict, at_once=self._may_halt_at_once):
            self.raise_if_halted(may_communicate=True)
