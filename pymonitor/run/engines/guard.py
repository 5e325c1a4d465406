"""Measures and records one of DeepSpeed's steps. See Note [DeepSpeed's step]."""

import math
from typing import Any, cast

from torch import distributed as dist
from torch.optim import Optimizer

from pymonitor import _native
from pymonitor.backends import devices
from pymonitor.backends.base import Backend, RecordRing
from pymonitor.backends.measurement import Measurement, OtherStages, StepInputs, native_policy
from pymonitor.backends.verdict import Verdict
from pymonitor.compat import deepspeed
from pymonitor.distributed.collectives import TorchCollective, world_size
from pymonitor.distributed.many_ranks import ManyRanks
from pymonitor.guard.step import Guard
from pymonitor.guard.weight_checks import WeightChecks
from pymonitor.model.search import refer_weakly
from pymonitor.model.table import MeasuredModel
from pymonitor.policy import Policy, WayIn
from pymonitor.run.barrier import StepBarrier
from pymonitor.run.engines.parameters import MasterWeights, WithBuffers
from pymonitor.run.engines.pending import PendingEngineStep
from pymonitor.updaters.inner import Update

# It skips a step whose norm is not finite, and does nothing else.
_SKIPPING = Policy(on_spike="log", max_consecutive_skips=None)
# Rounding to bfloat16 moves a norm by less than this share, and a wrong layout or scale by more.
_SAME_NORM = 0.01


class _Partitions(ManyRanks):
    """Each rank has its own share of the gradients and of the master weights."""

    def add_up(self, measured: Measurement, backend: Backend) -> None:
        super().add_up(measured, backend)
        # A NaN is found by the rank that holds its element, whichever rank's batch has made it.
        assert measured.exchange is not None
        measured.exchange.message[: measured.mask_words].view(_native.RANK_MASKS, -1)[1] = 0

    def _count_replicas(self) -> tuple[list[float], list[float]]:
        count = len(self._model.parameters.tensors)
        return [1.0] * count, [0.0] * count


class EngineGuard(Guard):
    """Every rank makes one on the same step. It enforces nothing."""

    def __init__(self, optimizer: Optimizer, pending: PendingEngineStep, way_in: WayIn) -> None:
        self._engine, self._pending = pending.engine, pending
        if pending.engine.withheld_buffers():
            optimizer = cast(Optimizer, WithBuffers(optimizer, pending.engine))
        model = MeasuredModel(optimizer, refer_weakly(pending.engine.model), None)
        model.parameters = pending.parameters
        super().__init__(optimizer, model, Policy(), None, enforces=False, way_in=way_in)
        if pending.engine.has_masters:
            self.weight_checks = WeightChecks(optimizer, MasterWeights(pending.engine))
        self._has_found_ranks, self._is_confirmed = True, False
        self._barrier: StepBarrier | None = None
        if world_size() > 1:
            collective = TorchCollective(dist.group.WORLD, model.parameters.device)  # type: ignore[arg-type]
            kind = _Partitions if pending.engine.is_partitioned else ManyRanks
            self.ranks = kind(collective, optimizer, model, has_same_weights=True)
            self._barrier = StepBarrier.of(self.ranks, guards=False)

    def follow_parameters(self) -> None:
        self.model.parameters.refresh()

    def prepare(self, ring: RecordRing | None) -> None:
        """No graph holds these steps."""

    def leave_ranks(self) -> None:
        """So that the others need not wait to learn of it."""
        if self._barrier:
            self._barrier.leave()

    def step(self, inputs: StepInputs, ring: RecordRing, update: Update) -> tuple[Verdict, Any]:
        assert update is not None
        inputs.facts.under_deepspeed = True
        tensors, skipped = self._gather(inputs), self._engine.skipped_steps
        with self.backend.make_current():
            measured = self.backend.measure(tensors, inputs)
            for amend in inputs.amendments:
                amend(measured)
            self.weight_checks.begin(self.steps, measured, tensors, self.backend, self.ranks)
            # DeepSpeed frees each group's gradients as it goes, to make room for the next.
            del tensors
            self._pending.parameters.shares = None
            update()
            self._wait_for_ranks()
            if self._engine.skipped_steps > skipped:
                self._mark_skipped(measured)
            elif not self._is_confirmed:
                self._confirm(measured)
            if self.ranks.group is not None:
                self.ranks.add_up(measured, self.backend)
            verdict = self.backend.decide(measured, ring)
            self.steps += 1
            self.pending.clear()
            if measured.weight_check:
                self.weight_checks.finish(measured, self.backend, sees_update=True)
        return verdict, None

    def _wait_for_ranks(self) -> None:
        device = self.model.parameters.device
        is_done = devices.current_stream(device).query if devices.is_cuda(device) else lambda: True
        if self._barrier and not self._barrier.are_all_here(self._pending.dropped, is_done):
            self._barrier = None
            raise deepspeed.Unsupported("unless every rank is watched and takes every step")

    def _mark_skipped(self, measured: Measurement) -> None:
        inputs = measured.inputs
        if self._engine.expects_overflows:
            inputs.found_inf = 1.0
            return
        # With no loss scale this is no routine overflow. DeepSpeed's own norm is then infinite,
        # also if that is only because its squares have left the range of float32.
        zero, infinite = (measured.norms.new_full((), value) for value in (0, math.inf))
        inputs.other_stages = OtherStages(zero, infinite, zero)
        inputs.policy = native_policy(_SKIPPING)

    def _confirm(self, measured: Measurement) -> None:
        """Once, since it waits for the device: have we found the gradients that DeepSpeed uses?"""
        with devices.waits_allowed(self.model.parameters.device):
            theirs, scale = self._engine.global_norm(), float(measured.inputs.grad_scale)
            # It unscales its norm by the next step's scale.
            if theirs is not None and scale != self._engine.loss_scale():
                return
            self._is_confirmed = True
            if theirs is None or not 0 <= theirs < math.inf:
                return
            squares = float(measured.norms[: len(measured.rows.gradients)].square().sum())
        ours = math.sqrt(self.ranks.mean_of(squares) * world_size()) / scale
        if not math.isclose(ours, theirs, rel_tol=_SAME_NORM):
            raise deepspeed.Unsupported(
                f"here, where it finds a gradient norm of {ours:.4g} and DeepSpeed has {theirs:.4g}"
            )
