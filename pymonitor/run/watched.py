"""One of the program's bare optimizers, and the steps that it takes.

Note [Weak optimizer]: the optimizer keeps its `WatchedOptimizer` alive, and all of ours reach the
optimizer through a weak proxy. So both are freed on the line where the optimizer alone would have
been. `type` sees the proxy, which is why the core asks for an optimizer's `__class__`.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from pymonitor.backends import devices
from pymonitor.backends.measurement import Measurement
from pymonitor.backends.scalars import Scalar
from pymonitor.capture.resuming import AtLoad
from pymonitor.checks import timing
from pymonitor.compat import deepspeed
from pymonitor.compat.hook_tables import keep_with
from pymonitor.distributed.collectives import is_horovod
from pymonitor.errors import raise_if_programs
from pymonitor.guard.delegate import SCALER_ATTRIBUTES, read_scaling
from pymonitor.guard.eligibility import check_wrappable
from pymonitor.guard.halt import TrainingDiverged
from pymonitor.guard.monitor import Monitor
from pymonitor.guard.step import Guard
from pymonitor.run import resuming
from pymonitor.run.barrier import StepBarrier
from pymonitor.run.followed import FollowedOptimizer
from pymonitor.run.loaders import Loaders
from pymonitor.run.runs import Runs
from pymonitor.run.stages import Stages
from pymonitor.torch_internals import version_of
from pymonitor.updaters.inner import update_later

# Threads that share an optimizer take turns. A step that lasts longer may be waiting for this one.
_SECONDS_FOR_A_TURN = 60.0


class ProgramsCall:
    """The program's own update. It runs at most once, and what it raises is not our failure."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self.has_begun = self.has_ended = False
        self.result: Any = None

    def __call__(self) -> None:
        self.has_begun = True
        self.result = self._call()
        self.has_ended = True


class WatchedOptimizer:
    is_stepped_by_engine = False

    def __init__(self, followed: FollowedOptimizer, runs: Runs) -> None:
        self.followed, self.optimizer, self._runs = followed, followed.optimizer, runs
        self.calls = 0
        self.needs_no_closure = False  # to have its gradients, as far as its steps have shown
        # It has a state already if it comes out of a pickle.
        self.at_load = AtLoad.of(self.optimizer) if self.optimizer.state else None
        self.is_earlier = False  # see `Watcher.notice`
        self.monitor: Monitor | None = None
        self.guards = runs.options.guards
        self._initial = runs.prepare(followed.pending.parameters)
        self._barrier: StepBarrier | None = None
        self._stages: Stages | None = None
        self._turn = threading.Lock()
        self._is_loss_accounted_for = False
        self._save_hook: RemovableHandle | None = None
        # Pyro makes its optimizers after the first backward pass, which was therefore not seen.
        self._is_made_late = followed.pending.has_gradients()
        timing.expect_steps(runs.options.folder, runs.options.mute)

    def check_kind(self) -> None:
        """Call it before the first step."""
        if deepspeed.is_stepping():  # see Note [DeepSpeed's step]
            self.followed.is_active = False
            self._say(
                "does not know how this version of DeepSpeed steps {}, so it neither records nor "
                "guards these steps."
            )
            return
        caught: list[warnings.WarningMessage] = []
        with contextlib.ExitStack() as stack:
            # The check warns of these, and the program's filters may raise. But any change to the
            # filters makes Python repeat the warnings that it has already shown.
            if any(p.dtype == torch.float16 for p in self.followed.pending.parameters.tensors):
                caught = stack.enter_context(warnings.catch_warnings(record=True))
                warnings.simplefilter("always")
            try:
                check_wrappable(self.optimizer, None)
            except TypeError:
                if any(isinstance(part, Optimizer) for part in vars(self.optimizer).values()):
                    self.followed.is_active = False  # such as SAM, whose inner one takes the step
                elif self.guards:
                    self.guards = False
                    self._say("cannot guard {}, which takes several gradients for one step.")
        for warning in caught:
            self._runs.say(f"warns that {warning.message}")

    def release(self) -> None:
        """Leaves the optimizer as it would be had it never been watched."""
        self._initial.statistics.detach()
        if (optimizer := self.followed.reference()) is not None:
            keep_with(optimizer, None)  # type: ignore[arg-type]
            if self._save_hook:
                self._save_hook.remove()
            if self.monitor:
                self.monitor.guard.inner.unfuse_counters()

    def fingerprint(self) -> str:
        """Of what a checkpoint would hold now. It waits for the device."""
        return resuming.fingerprint(self.optimizer, self.followed.pending.parameters)

    def weight_versions(self) -> list[int]:
        return list(map(version_of, self.followed.pending.parameters.tensors))

    def step(
        self,
        call: ProgramsCall | None,
        loaders: Loaders,
        overflowed: bool = False,
        is_too_late: bool = False,
    ) -> bool:
        """With no `call`, the update is the program's to go on with. True if it must not.

        Args:
            overflowed: Whether a loss scaler has skipped it.
            is_too_late: Whether the weights have moved already, so that it can only be recorded.
        """
        self.calls += 1
        try:
            if not self._turn.acquire(timeout=_SECONDS_FOR_A_TURN):
                raise TimeoutError("its steps on several threads wait for one another")
            try:
                if self.followed.is_active and (monitor := self._ready_monitor()):
                    if is_too_late and self.guards:
                        self._only_watch(monitor)
                    if monitor.rewind and not (call or overflowed):
                        self._stop_rewinding(monitor)
                    return self._record(monitor, call, loaders, overflowed)
            finally:
                self.followed.pending.end_step()
                self._turn.release()
        except Exception as error:
            is_the_programs = call is not None and call.has_begun and not call.has_ended
            if is_the_programs or isinstance(error, TrainingDiverged):
                raise
            raise_if_programs(error)
            self._give_up(error)
        if call and not call.has_begun:
            call()
        return False

    def _only_watch(self, monitor: Monitor) -> None:
        monitor.guard.pending.only_watch()
        self._say("cannot guard a step in which {} moves the weights without its closure's result.")

    def _stop_rewinding(self, monitor: Monitor) -> None:
        """A rewind has to set the rate for the update, and to see the weights after it."""
        monitor.rewind.remove_hooks()
        monitor.rewind = None
        self._say("leaves out --on-divergence for {}, which calls its closure within its update.")

    def _give_up(self, error: Exception) -> None:
        self.followed.is_active = False
        if self.monitor:
            self.monitor.guard.inner.unfuse_counters()
        verb = "guarding" if self.guards else "watching"
        self._say(f"is no longer {verb} {{}} ({type(error).__name__}: {error}). Training goes on.")

    def _ready_monitor(self) -> Monitor | None:
        if self.monitor is None:
            if (monitor := self._begin()) is None:
                self.followed.is_active = False
                return None
            self.monitor = monitor
            self.guards = self.monitor.guard.enforces
        if self.monitor.guard.backend.is_capturing():
            self._say("cannot see the steps of {} that are replayed from a CUDA graph.")
            return None
        return self.monitor

    def _begin(self) -> Monitor | None:
        if is_horovod(self.optimizer):
            raise NotImplementedError("under Horovod, wrap it in a MonitoredOptimizer")
        start = self._start(self.at_load)
        return self._runs.begin(self.followed, self._make_guard, self._initial, start)

    def _make_guard(self, key: str) -> Guard:
        guard, self._stages = self._runs.make_guard(key, self.followed, self.guards, self._initial)
        return guard

    def _start(self, at_load: AtLoad | None) -> resuming.Start:
        orders = [fetched.batch.order for fetched in self.followed.pending.batches[-1:]]
        length = orders[0].length if orders and orders[0] else None
        scale = vars(self.optimizer).get("grad_scale")  # which a scaler leaves for a fused one
        loss = self.followed.unscaled_loss(scale)
        return resuming.Start(at_load, self.fingerprint, loss, length, is_earlier=self.is_earlier)

    def _record(
        self, monitor: Monitor, call: ProgramsCall | None, loaders: Loaders, overflowed: bool
    ) -> bool:
        guard, attributes = monitor.guard, vars(self.optimizer)
        if self._barrier or self._stages:
            if checks := monitor.observers.find(timing.TimingChecks):
                checks.before_waiting()
            self._meet_ranks(monitor)
        scaling = read_scaling(self.optimizer)
        # The verdict takes the place of what a scaler has left for a fused optimizer.
        left = {
            name: attributes.pop(name)
            for name in SCALER_ATTRIBUTES
            if self.guards and name in attributes
        }
        if overflowed:
            scaling["found_inf"] = 1.0
        try:
            loss = self._loss(scaling.get("grad_scale"))
            verdict, _ = monitor.step(loss, scaling, call or update_later, self._amendments())
        finally:
            attributes.update(left)
        self._say_if_no_loader(loaders, guard.is_leader)
        self._runs.note_step(monitor)
        if guard.inner.has_fused_counters and not self._save_hook:
            restore = guard.inner.as_if_never_fused
            self._save_hook = self.optimizer.register_state_dict_post_hook(
                lambda _, saved: restore(saved)
            )
        if self._barrier is None and guard.ranks.group is not None:
            self._barrier = StepBarrier.of(guard.ranks, self.guards)
        return call is None and self.guards and verdict.read().skips

    def _amendments(self) -> list[Callable[[Measurement], None]]:
        amendments: list[Callable[[Measurement], None]] = []
        if unclipped := self.followed.pending.unclipped():
            # Clipping spreads a NaN and hides a spike. But a guard must judge what will be applied.
            amendments.append(functools.partial(unclipped.put_into, with_norms=not self.guards))
        if self._stages:
            amendments.append(self._stages.add_up)
        return amendments

    def _meet_ranks(self, monitor: Monitor) -> None:
        guard, pending = monitor.guard, self.followed.pending
        device = pending.parameters.device
        is_done = devices.current_stream(device).query if devices.is_cuda(device) else lambda: True
        if self._stages and not self._stages.are_together(pending.dropped, is_done):
            self._stages = None
            self._say("no longer sees the ranks step as one pipeline, so each skips alone in {}.")
        if self._barrier is None or self._barrier.are_all_here(pending.dropped, is_done):
            return
        self._barrier = None
        guard.leave_ranks()
        self._say(
            f"did not see every rank take step {guard.first_step + guard.steps} of {{}}. If the "
            "program lets a rank leave out a step that the others take, their weights differ from "
            "here on."
        )
        if pending.parameters.has_dtensors:
            raise RuntimeError("one rank cannot measure a sharded model")
        self._say("goes on with each rank's own loss, and no longer compares the ranks.")

    def _loss(self, grad_scale: Scalar | None) -> Scalar | None:
        pending = self.followed.pending
        if pending.steps_copies and (
            doubt := pending.copies.doubt_about_loss(pending.passes, pending.has_scaler)
        ):
            pending.total = None
            self._say(
                f"leaves out a loss {doubt}, because {{}} steps copies of the weights. Its norms "
                "are of the gradients as the program hands them over."
            )
            return None
        if (loss := self.followed.unscaled_loss(grad_scale)) is not None:
            self._is_loss_accounted_for = True
            return loss
        is_excused = self._is_loss_accounted_for or (self._is_made_late and self.calls == 1)
        if not is_excused and self.followed.pending.has_gradients():
            self._is_loss_accounted_for = True
            self._say(
                "cannot tell which tensor is the loss of {}, because its gradients did not come "
                "from backward() on a single number. It goes on with the gradients alone."
            )
        return None

    def _say_if_no_loader(self, loaders: Loaders, is_leader: bool) -> None:
        if loaders.is_ambiguous:
            self._say(
                "cannot tell which loader trains {}, because several gave a batch for one step. It "
                "goes on, but cannot name the samples of such a step."
            )
        elif self.calls == 1 and not self.followed.has_seen_loader and is_leader:
            self._runs.say(
                "cannot tell which loader trains, because it saw no batch come from "
                "torch.utils.data.DataLoader. It goes on, but cannot name samples."
            )

    def _say(self, text: str) -> None:
        name = self.monitor and self.monitor.settings.name
        kind = self.optimizer.__class__.__name__
        self._runs.say(text.replace("{}", f"{name} ({kind})" if name else kind, 1))
