"""One step: measure, add up, decide, enforce."""

import threading
from typing import Any

import torch
from torch.optim import Optimizer

from pymonitor import _native
from pymonitor.backends import devices
from pymonitor.backends.base import Backend, RecordRing
from pymonitor.backends.choice import choose_backend
from pymonitor.backends.cpu import CpuBackend
from pymonitor.backends.measurement import StepInputs
from pymonitor.backends.verdict import Verdict
from pymonitor.distributed.collectives import job_rank
from pymonitor.distributed.groups import GroupChoice, find_ranks
from pymonitor.distributed.ranks import Ranks
from pymonitor.guard.eligibility import check_disjoint
from pymonitor.guard.halt import explain_halt
from pymonitor.guard.pending import Pending
from pymonitor.guard.sgd import add_sgd_rates, is_scale_invariant, is_sgd
from pymonitor.guard.turns import takes_turn
from pymonitor.guard.weight_checks import WeightChecks
from pymonitor.messages import say
from pymonitor.model import shards
from pymonitor.model.optimizer_list import members_of
from pymonitor.model.rates import read_rates
from pymonitor.model.table import MeasuredModel, TensorTable
from pymonitor.policy import Policy, WayIn, how_to_set
from pymonitor.updaters.choice import Updater, choose_updater
from pymonitor.updaters.host import HostUpdater, UnguardedUpdater
from pymonitor.updaters.inner import InnerOptimizer, Update, update_later

# `guard` is the id of the wrapper's guard that took this thread's latest step.
latest_on_thread = threading.local()


class Guard:
    def __init__(
        self,
        optimizer: Optimizer,
        model: MeasuredModel,
        policy: Policy,
        group: GroupChoice,
        *,
        enforces: bool = True,
        way_in: WayIn = "wrapper",
    ) -> None:
        """If `enforces` is false, each step is judged and recorded, but left as it is."""
        self.optimizer, self.policy, self.process_group = optimizer, policy, group
        self.model, self.enforces, self.way_in = model, enforces, way_in
        self.inner = InnerOptimizer(optimizer, is_inside_step=way_in != "wrapper")
        self.weight_checks = WeightChecks(optimizer, model.parameters)
        self.pending = Pending(policy, enforces)
        self.steps = 0  # as the host counts them, which leaves out replays of a graph
        self.first_step = 0  # the number of the first, if the program took some without us
        # The ranks are found on the first step, since trainers wrap and shard models late.
        self.ranks, self._has_found_ranks = Ranks(), False
        state = torch.zeros(_native.GUARD_STATE_WORDS, dtype=torch.int64, device=devices.HOST)
        self.backend: Backend = CpuBackend(state, devices.HOST)
        self._choose_for(devices.HOST)
        self._has_warned = False

    def step(self, inputs: StepInputs, ring: RecordRing, update: Update) -> tuple[Verdict, Any]:
        """Returns the verdict, and what the update returned. Call `follow_parameters` first."""
        tensors = self._gather(inputs)
        # An update that we do not call can obey the verdict only once the host has read it.
        updater = self._host_updater if update is update_later else self.updater
        with self.backend.make_current():
            measured = self.backend.measure(tensors, inputs)
            for amend in inputs.amendments:
                amend(measured)
            self.weight_checks.begin(self.steps, measured, tensors, self.backend, self.ranks)
            if self.ranks.group is not None:
                self.ranks.add_up(measured, self.backend)
            verdict = self.backend.decide(measured, ring)
            self.steps += 1
            if self.pending.is_used:
                self.pending.clear()
            try:
                if self.model.running_stats.has_buffers:
                    self.model.running_stats.keep_or_restore(verdict)
                result = updater.apply(verdict, tensors, update)
            finally:
                if measured.weight_check:
                    self.weight_checks.finish(measured, self.backend, update is not update_later)
        if not self.inner.is_inside_step:
            latest_on_thread.guard = id(self)
        if not self._has_warned and (obstacle := self.backend.obstacle or updater.obstacle):
            self._warn_of(obstacle)
        if self.backend.has_halted(verdict, at_once=self._may_halt_at_once):
            self.raise_if_halted(may_communicate=True)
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

    def how_to_set(self, name: str, value: str) -> str:
        return how_to_set(name, value, self.way_in)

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
        remedy = None if rewinds else self.how_to_set("on_divergence", "rewind")
        raise explain_halt(halted.streak, self.first_step, parameters.names, layers, weight, remedy)

    def follow_parameters(self) -> None:
        if self.model.parameters.refresh() or not self._has_found_ranks:
            self._has_found_ranks = False  # until the search has raised nothing
            check_disjoint(members_of(self.optimizer), self.model.module)
            self.model.find_modules()
            self.ranks = find_ranks(self.ranks, self.optimizer, self.model, self.process_group)
            self._has_found_ranks = True
            self._choose_for(self.backend.gradient_device)

    def leave_ranks(self) -> None:
        """Goes on with no collective. The same rank still writes the files."""
        is_leader, self.ranks, self.process_group = self.is_leader, Ranks(), "local"
        self.ranks.is_leader = is_leader
        self._choose_for(self.backend.gradient_device)

    def _choose_for(self, device: torch.device | None) -> None:
        self.backend = backend = choose_backend(self.backend, device)
        inner, parameters = self.inner, self.model.parameters
        self.updater: Updater
        self._host_updater: Updater
        if self.enforces:
            self.updater = choose_updater(
                inner, parameters, backend, self.ranks.obstacle(backend.device)
            )
            self._host_updater = HostUpdater(inner, parameters, self.updater.obstacle)
        else:
            self.updater = self._host_updater = UnguardedUpdater(inner)
        self._needs_sgd_rates = is_sgd(self.optimizer) and (
            self.policy.max_norm == "auto" or (self.enforces and self.policy.on_spike != "log")
        )
        # Another rank's verdict may stay on its device, and all must raise on the same step.
        self._may_halt_at_once = self.ranks.group is None or device == devices.HOST

    def _gather(self, inputs: StepInputs) -> TensorTable:
        """Also completes the inputs, and chooses anew if the gradients have moved."""
        if self.inner.is_horovod:
            self.inner.optimizer.synchronize()
        inputs.is_captured = self.backend.decides_on_device and self.backend.is_capturing()
        inputs.facts.lr = read_rates(self.optimizer.param_groups)
        inputs.facts.takes_turn = takes_turn(self.optimizer, inputs.loss)
        if inputs.facts.vitals:
            inputs.facts.scale_invariant = is_scale_invariant(self.optimizer)
            inputs.facts.way_in = self.way_in
        if self._needs_sgd_rates:
            add_sgd_rates(self.optimizer, inputs)
        has_graph = inputs.is_captured or self.backend.is_captured  # whose replays we cannot count
        tensors = self.model.tensors(
            with_weights=self._needs_sgd_rates
            and (has_graph or _native.weights_are_due(self.steps))
        )
        if tensors.device != self.backend.gradient_device:
            self._choose_for(tensors.device)
            inputs.is_captured = self.backend.is_capturing()
        if inputs.is_captured and (
            obstacle := self.backend.obstacle or self.updater.capture_obstacle(tensors)
        ):
            raise RuntimeError(f"this step cannot be captured in a graph, because {obstacle}")
        if self.pending.is_used:
            self.pending.check_capture(inputs.is_captured)
        return tensors

    def _warn_of(self, obstacle: str) -> None:
        from pymonitor.backends.self_check import is_news

        self._has_warned = True
        if is_news(obstacle):
            say(f"pymonitor waits for the device once a step, because {obstacle}.")
