"""Gives each optimizer that steps its model, its ranks and its folder."""

import functools
import gc
import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer

from pymonitor.backends.base import Backend
from pymonitor.checks.loop.helpers.modes import is_training
from pymonitor.distributed.collectives import job_rank, world_size
from pymonitor.formats import run_folders
from pymonitor.guard.monitor import Monitor
from pymonitor.guard.settings import Settings
from pymonitor.guard.step import Guard
from pymonitor.model import shards
from pymonitor.model.naming import Model, named_modules, unwrapped
from pymonitor.model.parameters import Parameters
from pymonitor.model.running_stats import RunningStats
from pymonitor.model.search import Gathered, find_model, refer_weakly
from pymonitor.model.table import MeasuredModel
from pymonitor.outputs.attempt import Attempt, FactsOfCrash
from pymonitor.outputs.run_files import RunFiles
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.policy import Policy
from pymonitor.run import ranks, resuming
from pymonitor.run.messages import Messages
from pymonitor.run.options import Options
from pymonitor.run.pending import PendingStep
from pymonitor.run.stages import Stages, Traffic
from pymonitor.run.tracing import Tracing
from pymonitor.telemetry.close_timeout import DEFAULT_TIMEOUT
from pymonitor.tracing.trace import Tracer

# Each costs a search of the heap, and some programs make one for every parameter or batch.
MAX_OPTIMIZERS = 64


class InitialModelState(NamedTuple):
    """A model as it was when its optimizer was made. By the first step a batch has been through."""

    is_training: bool
    statistics: RunningStats
    traffic: Traffic


class Follower(Protocol):
    optimizer: Any
    pending: PendingStep

    def attach(self, monitor: Monitor) -> None: ...


class _ParameterMarks:
    """Knows parameters again without a weak reference, with which torch would not swap them."""

    def __init__(self, params: list[Tensor]) -> None:
        self.ids = list(map(id, params))
        dense = (part for part in map(shards.local, params) if part.layout == torch.strided)
        # Once this has been freed, the ids may be those of other tensors.
        self._storage = next((StorageWeakRef(part.untyped_storage()) for part in dense), None)

    def are_of(self, params: list[Tensor]) -> bool:
        is_alive = self._storage is not None and not self._storage.expired()
        return is_alive and self.ids == list(map(id, params))


@dataclass
class _Run:
    """It keeps no model alive."""

    name: str | None
    kind: type[Optimizer]
    params: _ParameterMarks
    monitor: "weakref.ref[Monitor]"
    backend: Backend  # which holds the guard's history
    folder: RunFolder
    steps: int = 0
    first_step: int = 0
    epochs: int = 0
    state_id: int | None = None  # of a parameter's state, if this rank writes the steps


class Runs:
    def __init__(
        self, options: Options, messages: Messages, count_optimizers: Callable[[], int]
    ) -> None:
        self.options, self._messages, self.say = options, messages, messages.say
        self._count_optimizers = count_optimizers
        self.tracing: Tracing | None = None
        self._runs: dict[str | None, _Run] = {}
        self._numbers = itertools.count()  # which threads can share
        self._prepared = self._begun = self.steps = 0
        # Each with whether its folder is ours.
        self._wrappers = weakref.WeakKeyDictionary[Monitor, bool]()

    def prepare(self, parameters: Parameters) -> InitialModelState:
        self._prepared += 1
        model = find_model(parameters.tensors) if self._prepared <= MAX_OPTIMIZERS else None
        statistics = RunningStats()
        if self.options.guards:
            statistics.find_layers(named_modules(model))
        if self.options.traces and self._prepared == 1:
            # Only the thread that starts a trace can end it, and a block has to.
            if self.options.block_thread in (None, threading.get_ident()):
                self.tracing = Tracing()
            else:
                self.say("traces only the thread that has entered the block.")
        return InitialModelState(is_training(model), statistics, Traffic())

    def begin(
        self,
        follower: Follower,
        make_guard: Callable[[str], Guard],
        initial: InitialModelState,
        start: resuming.Start,
        mute: tuple[str, ...] = (),
    ) -> Monitor | None:
        """For an optimizer that is about to take its first step.

        `make_guard` gets a key under which the ranks can meet.
        """
        self._begun += 1
        if self._begun > MAX_OPTIMIZERS:
            self.say(f"neither records nor guards any optimizer after the first {MAX_OPTIMIZERS}.")
            return None
        self._messages.show_logging()
        if self.options.is_named_by_clock and self._begun == 1:
            self.options = self.options._replace(folder=ranks.agree_on(self.options.folder))
        optimizer, parameters = follower.optimizer, follower.pending.parameters
        parameters.refresh()
        earlier = self._find_earlier(optimizer, parameters)
        guard = make_guard(str(self._begun))
        settings = Settings(
            policy=guard.policy,
            log_dir=self.options.folder,
            name=earlier.name if earlier else self._next_name(),
            mute=self.options.mute + mute,
        )
        monitor = Monitor(guard, settings, settings.find_folder())
        monitor.plug_in("loop").restart(initial.is_training)
        follower.attach(monitor)
        files: RunFiles = monitor.plug_in("files")
        if earlier:
            guard.first_step = earlier.first_step
            guard.go_on_from(earlier.backend, earlier.steps)
            monitor.plug_in("batches").epochs, files.folder = earlier.epochs, earlier.folder
            earlier.folder.is_settled = False  # the earlier writer may still be closing
        self._add_run(monitor, optimizer.__class__, parameters.tensors)
        self._open(monitor, None if earlier else start)
        resumes = monitor.plug_in("resumes")
        if resumes.saved or not start.is_earlier:
            # Accelerate loads even an empty state, and a program may have loaded its weights alone.
            has_state = start.at_load is not None and bool(optimizer.state)
            monitor.is_loaded = has_state or (guard.first_step > 0 and not earlier)
            resumes.at_load = start.at_load
        return monitor

    def join_wrapper(self, monitor: Monitor) -> None:
        """A wrapper that the program made keeps its settings, and gets a folder if it has none."""
        self._wrappers.setdefault(monitor, monitor.folder is None)
        if monitor.folder is None:
            name = self._next_name()
            monitor.use_folder(self.options.folder / (name or ""))
            monitor.recorder.reopen_on_next_step()
            self._add_run(monitor, Optimizer, [], name)
        elif not self._wrappers[monitor]:
            self.say(f"reports on all that the wrapper has recorded in its own {monitor.folder}.")
        self.trace(monitor.guard.model.module)
        if job_rank(monitor.guard.optimizer) == 0:
            folder = monitor.plug_in("files").folder
            self._messages.report_at_exit(folder, _describe(monitor.guard))
        else:
            self._messages.note_shared_run(monitor.folder)

    def record_crash(self, error: BaseException, facts: FactsOfCrash) -> None:
        """Of a run that has taken no step, and so has no folder yet."""
        home = self.options.folder / (self._next_name() or "")
        is_this_programs = run_folders.ended(home) >= self._messages.began
        has_child_trained = is_this_programs and run_folders.has_steps(home)
        if job_rank(None) or has_child_trained or self._begun >= MAX_OPTIMIZERS:
            return
        # A hang may have come first, and made the folder.
        folder = RunFolder(run_folders.identity_of(home) if is_this_programs else "")
        folder.home = home
        folder.claim()
        try:
            (attempt := Attempt(folder, 0, facts)).begin()
            attempt.fail(error)
            attempt.finish()
        finally:
            folder.release()
        self._messages.report_at_exit(folder, "the program")

    def note_step(self, monitor: Monitor) -> None:
        """Keeps what an optimizer that replaces this one needs to go on with its run."""
        run, guard = self._runs[monitor.settings.name], monitor.guard
        run.backend, run.steps, run.first_step = guard.backend, guard.steps, guard.first_step
        run.epochs = monitor.plug_in("batches").epochs
        if monitor.plug_in("files").writes and (state := guard.optimizer.state):
            run.state_id = id(next(iter(state.values())))

    def note_saving(self, saved: list[Any]) -> None:
        """The program is about to save these optimizers, or these results of their `state_dict`."""
        for run in list(self._runs.values()):
            if run.monitor() is None and run.state_id is not None:
                resuming.note_saving_of_freed(
                    saved, run.state_id, run.folder, run.first_step + run.steps
                )

    def after_step(self, follower: object) -> None:
        self.steps += 1
        if self.tracing and self.tracing.is_this_threads:
            self.tracing.after_step(follower, self._count_optimizers())

    def tracer(self) -> Tracer | None:
        return self.tracing.tracer if self.tracing and self.tracing.is_this_threads else None

    def flush(self) -> None:
        for monitor in self._monitors():
            monitor.recorder.finish_writing()

    def close(self) -> None:
        for monitor in self._monitors():
            monitor.close(DEFAULT_TIMEOUT, may_raise=False)

    def release(self) -> None:
        """After `close`, for a program that goes on without us."""
        # Now, since the collector could free their pinned memory on any thread, or after a fork.
        self.tracing, self._runs = None, {}
        for monitor, has_our_folder in list(self._wrappers.items()):
            if has_our_folder:
                monitor.leave_folder()

    def _monitors(self) -> set[Monitor]:
        return {*self._wrappers, *filter(None, (run.monitor() for run in self._runs.values()))}

    def make_guard(
        self, key: str, follower: Follower, guards: bool, initial: InitialModelState
    ) -> tuple[Guard, Stages | None]:
        optimizer, parameters = follower.optimizer, follower.pending.parameters
        model, is_stage = find_model(parameters.tensors), initial.traffic.has_gone_both_ways()
        sample = functools.partial(ranks.sample_of, optimizer, parameters)
        agreement = ranks.meet(f"{key}-{guards}", sample, is_stage)
        may_be_shards = agreement in (ranks.RankAgreement.UNLIKE, ranks.RankAgreement.MISSING)
        if may_be_shards and model is None and follower.pending.steps_copies:
            # See Note [Master copies].
            raise NotImplementedError(
                "it steps copies of the weights, of which this rank may hold only a share"
            )
        if agreement is ranks.RankAgreement.MISSING:
            unguarded = ", and does not guard, since the ranks would drift apart" if guards else ""
            self.say(
                f"did not hear from all {world_size()} ranks, so it sees only this rank's loss"
                f"{unguarded}. To watch them all, start them with `torchrun -m pymonitor run`."
            )
            guards = False
        self.trace(model)
        measured = MeasuredModel(
            optimizer, refer_weakly(model), initial.statistics if guards else None
        )
        group = ranks.choose_group(agreement, model, parameters)
        policy = self.options.policy if guards else Policy()
        is_pipeline = guards and agreement is ranks.RankAgreement.STAGES
        if is_pipeline and policy.on_divergence != "log":
            self.say("leaves out --on-divergence, since each stage of a pipeline would act alone.")
            policy = replace(policy, on_divergence="log")
        guard = Guard(
            optimizer, measured, policy, group, enforces=guards, way_in=self.options.way_in
        )
        return guard, Stages(parameters.device) if is_pipeline else None

    def _open(self, monitor: Monitor, start: resuming.Start | None) -> None:
        """Settles which run this is, and the number of its first step."""
        guard, files = monitor.guard, monitor.plug_in("files")
        guard.follow_parameters()
        monitor.open()
        if start:
            guard.first_step = resuming.resume(monitor, self.options, start)
        files.claim()
        (guard.first_step,) = guard.ranks.from_leader([guard.first_step])
        monitor.recorder.ring.first_step = guard.first_step
        if files.writes:
            subject = _describe(guard)
            self._messages.report_at_exit(files.folder, subject)
            if files.folder.path:
                self._messages.announce(subject, files.folder.path, guard.enforces)
            if start and start.at_load and not guard.first_step and guard.optimizer.state:
                self.say(f"cannot tell how many steps {subject} has taken, so it counts from 0.")
        else:
            self._messages.note_shared_run(files.folder.home)

    def _add_run(
        self, monitor: Monitor, kind: type[Optimizer], params: list[Tensor], name: str | None = None
    ) -> None:
        name, folder = name or monitor.settings.name, monitor.plug_in("files").folder
        self._runs[name] = _Run(
            name, kind, _ParameterMarks(params), weakref.ref(monitor), monitor.guard.backend, folder
        )

    def trace(self, model: Model | None) -> None:
        if self.tracing and model is not None:
            self.tracing.add(model)

    def _next_name(self) -> str | None:
        return f"optimizer{number}" if (number := next(self._numbers)) else None

    def _find_earlier(self, optimizer: Optimizer, parameters: Parameters) -> _Run | None:
        """A program that replaces its optimizer, as to change the rate, goes on with one run."""
        for run in list(self._runs.values()):
            if run.kind is optimizer.__class__ and run.params.are_of(parameters.tensors):
                if run.monitor():
                    gc.collect()  # it may be waiting in a cycle of the program's
                if run.monitor() is None:
                    return run
        return None


def _describe(guard: Guard) -> str:
    optimizer, model = guard.optimizer, guard.model.module
    kind = optimizer.__class__.__name__
    if model is None:
        return kind
    if isinstance(model, Gathered):
        return f"{kind} on {', '.join(model)}"
    # An actor and a critic are parts of one module, as are the two networks of a Lightning GAN.
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    parts = (name for name, part in named_modules(model) if set(map(id, part.parameters())) == held)
    whole = type(unwrapped(model)).__name__
    return f"{kind} on {'.'.join(filter(None, (whole, next(parts, ''))))}"
