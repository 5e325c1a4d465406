"""Gives each optimizer that steps its model, its ranks and its folder."""

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from pymonitor.backends.base import Backend
from pymonitor.checks.loop.helpers.modes import is_training
from pymonitor.distributed.collectives import world_size
from pymonitor.guard.recorder import Recorder
from pymonitor.model.naming import Model, named_modules, unwrapped
from pymonitor.model.parameters import Parameters
from pymonitor.model.running_stats import RunningStats
from pymonitor.model.search import Gathered, find_model
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.run import ranks
from pymonitor.run.recording import ProgramsGuard, ProgramsRecorder
from pymonitor.run.stages import Stages, Traffic
from pymonitor.run.tracing import Tracing
from pymonitor.telemetry.close_timeout import DEFAULT_TIMEOUT
from pymonitor.telemetry.destinations import Destinations
from pymonitor.tracing.trace import Tracer

if TYPE_CHECKING:
    from pymonitor.run.session import Session

# Each costs a search of the heap, and some programs make one for every parameter or batch.
MAX_OPTIMIZERS = 64


class InitialModelState(NamedTuple):
    """A model as it was when its optimizer was made. By the first step a batch has been through."""

    is_training: bool
    statistics: RunningStats
    traffic: Traffic


@dataclass
class _Run:
    """It keeps no model alive."""

    name: str | None
    kind: type[Optimizer]
    params: list["weakref.ref[Tensor]"]
    recorder: "weakref.ref[Recorder]"
    backend: Backend  # which holds the guard's history
    folder: RunFolder
    steps: int = 0
    first_step: int = 0
    epochs: int = 0


class Runs:
    def __init__(self, session: "Session", count_optimizers: Callable[[], int]) -> None:
        self._session, self.options, self.say = session, session.options, session.say
        self._count_optimizers = count_optimizers
        self.tracing: Tracing | None = None
        self._runs: dict[str | None, _Run] = {}
        self._prepared = self._begun = 0
        self._has_traced = False
        self._wrappers: weakref.WeakSet[Recorder] = weakref.WeakSet()

    def prepare(self, parameters: Parameters) -> InitialModelState:
        self._prepared += 1
        if self._runs and self._prepared <= MAX_OPTIMIZERS:
            gc.collect()  # so that an earlier model has left the device before this one trains
        model = find_model(parameters.tensors) if self._prepared <= MAX_OPTIMIZERS else None
        statistics = RunningStats()
        if self.options.guards:
            statistics.find_layers(named_modules(model))
        if self.options.traces and self._prepared == 1:
            self.tracing = Tracing()
        return InitialModelState(is_training(model), statistics, Traffic())

    def begin(
        self,
        optimizer: Optimizer,
        parameters: Parameters,
        guards: bool,
        outset: InitialModelState,
        is_loaded: bool,
    ) -> ProgramsRecorder | None:
        self._begun += 1
        if self._begun > MAX_OPTIMIZERS:
            self.say(f"neither records nor guards any optimizer after the first {MAX_OPTIMIZERS}.")
            return None
        self._session.show_messages()
        if self.options.is_named_by_clock and self._begun == 1:
            self.options = self.options._replace(folder=ranks.agree_on(self.options.folder))
        earlier = self._find_earlier(optimizer, parameters)
        name = earlier.name if earlier else self._next_name()
        model = find_model(parameters.tensors)
        is_stage = outset.traffic.has_gone_both_ways()
        company = ranks.meet(f"{self._begun}-{guards}", optimizer, parameters, is_stage)
        if company is ranks.RankAgreement.MISSING:
            self.say(
                f"did not hear from all {world_size()} ranks, so it sees only this rank's loss"
                f"{', and does not guard, since the ranks would drift apart' * guards}. To watch "
                "them all, start them with `torchrun -m pymonitor run`."
            )
            guards = False
        group = ranks.choose_group(company, model, parameters)
        guard = ProgramsGuard(optimizer, model, group, outset.statistics if guards else None)
        if guards and company is ranks.RankAgreement.STAGES:
            guard.stages = Stages(parameters.device)
        destinations = Destinations.from_arguments(self.options.folder, name, ())
        subject = _describe(optimizer, model)

        def on_folder(recorder: ProgramsRecorder) -> None:
            self._session.report_at_exit(recorder.folder, recorder.tally, subject)
            if recorder.folder.path:
                self._session.announce(subject, recorder.folder.path, guards)
            if recorder.is_resumed and not recorder.next_step and recorder.guard.optimizer.state:
                self.say(f"cannot tell at which step {subject} was saved, so it counts from 0.")

        recorder = ProgramsRecorder(guard, destinations, outset.is_training, on_folder)
        recorder.is_resumed = is_loaded and not earlier
        recorder.default_folder = self.options.folder if self.options.is_named_by_clock else None
        if earlier:
            guard.first_step = earlier.first_step
            guard.go_on_from(earlier.backend, earlier.steps)
            recorder.tracker.epochs, recorder.folder = earlier.epochs, earlier.folder
            earlier.folder.is_settled = False  # the earlier writer may still be closing
        if self.tracing and model is not None:
            self.tracing.models.add(model)
        params = list(map(weakref.ref, parameters.tensors))
        self._runs[name] = _Run(
            name, type(optimizer), params, weakref.ref(recorder), guard.backend, recorder.folder
        )
        return recorder

    def after_step(self, recorder: ProgramsRecorder) -> None:
        run, guard = self._runs[recorder.destinations.name], recorder.guard
        run.backend, run.steps, run.epochs = guard.backend, guard.steps, recorder.tracker.epochs
        run.first_step = guard.first_step
        if self.tracing and self.tracing.is_this_threads:
            self.tracing.after_step(recorder, self._count_optimizers())

    def trace_without_a_step(self) -> None:
        """The program's own wrapper takes the steps, and its findings must stay as they were."""
        finding = self.tracing.conclude_alone() if self.tracing and self.tracer() else None
        if finding and not self._has_traced:
            self._has_traced = True
            self.say(f"traced a value that is not finite. {finding.message}")

    def tracer(self) -> Tracer | None:
        return self.tracing.tracer if self.tracing and self.tracing.is_this_threads else None

    def join_wrapper(self, recorder: Recorder) -> None:
        """A wrapper that the program made keeps its settings, and gets a folder if it has none."""
        if recorder.destinations.folder is None:
            name = self._next_name()
            self._runs[name] = _Run(
                name, Optimizer, [], weakref.ref(recorder), recorder.guard.backend, recorder.folder
            )
            recorder.close(DEFAULT_TIMEOUT, may_raise=False)  # its next step opens the new outputs
            folder = self.options.folder / (name or "")
            recorder.destinations = replace(recorder.destinations, folder=folder)
        self._wrappers.add(recorder)
        if self.tracing and recorder.guard.model.module is not None:
            self.tracing.models.add(recorder.guard.model.module)
        if recorder.job_rank == 0 and recorder.destinations.folder:
            subject = _describe(recorder.guard.optimizer, recorder.guard.model.module)
            self._session.report_at_exit(recorder.folder, recorder.tally, subject)

    def close(self) -> None:
        for recorder in {*self._wrappers, *(run.recorder() for run in self._runs.values())}:
            if recorder:
                recorder.close(DEFAULT_TIMEOUT, may_raise=False)

    def _next_name(self) -> str | None:
        return f"optimizer{len(self._runs)}" if self._runs else None

    def _find_earlier(self, optimizer: Optimizer, parameters: Parameters) -> _Run | None:
        """A program that replaces its optimizer, as to change the rate, goes on with one run."""
        if self._runs:
            gc.collect()  # we are in a cycle with each optimizer, which would put off its end
        params = list(map(id, parameters.tensors))
        for run in self._runs.values():
            is_same = run.kind is type(optimizer) and [id(p()) for p in run.params] == params
            if is_same and run.recorder() is None:
                return run
        return None


def _describe(optimizer: Optimizer, model: Model | None) -> str:
    kind = type(optimizer).__name__
    if model is None:
        return kind
    if isinstance(model, Gathered):
        return f"{kind} on {', '.join(model)}"
    # An actor and a critic are parts of one module, as are the two networks of a Lightning GAN.
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    parts = (name for name, part in named_modules(model) if set(map(id, part.parameters())) == held)
    whole = type(unwrapped(model)).__name__
    return f"{kind} on {'.'.join(filter(None, (whole, next(parts, ''))))}"
