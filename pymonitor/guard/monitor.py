"""One optimizer's guard, with its plug-ins and its outputs. Every way in ends here."""

import importlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from pymonitor.backends.measurement import Measurement
from pymonitor.backends.scalars import Scalar
from pymonitor.backends.verdict import Verdict
from pymonitor.events import Observer, Observers
from pymonitor.guard import checkpoint, shutdown
from pymonitor.guard.recorder import Recorder
from pymonitor.guard.settings import Settings
from pymonitor.guard.step import Guard
from pymonitor.telemetry import vitals
from pymonitor.updaters.inner import Update

# All that the core knows of its plug-ins. Each is imported when it is first needed, and is made
# from a weak proxy of its `Monitor`. They hear of a step in this order.
_PLUG_INS = {
    "files": "pymonitor.outputs.run_files:RunFiles",
    "batches": "pymonitor.capture.tracker:BatchTracker",
    "resumes": "pymonitor.capture.resuming:Resumes",
    "fingerprints": "pymonitor.capture.step_fingerprints:StepFingerprints",
    "diagnosis": "pymonitor.diagnosis.observer:Diagnosis",
    "loop": "pymonitor.checks.loop:LoopChecks",
    "timing": "pymonitor.checks.timing:TimingChecks",
}
_WITH_A_FOLDER = "files", "fingerprints"
# It steers, so it is no observer, but a guard around the guard.
_REWIND = "pymonitor.rewind.guard:RewindingGuard"
_AS_HTML = "pymonitor.report.notebook:wrapper_as_html"


class Monitor:
    """Attributes:
    folder: The `log_dir` with the run's name.
    rewind: The `RewindingGuard`, if the policy asks for one, or a checkpoint has its history.
    """

    def __init__(self, guard: Guard, settings: Settings, folder: Path | None) -> None:
        self.guard, self.settings, self.folder = guard, settings, folder
        self.observers = Observers()
        self.recorder = Recorder(guard, settings, self.observers)
        self.rewind: Any = None
        self.has_stepped = False
        self.is_loaded = False  # since the latest step
        self._plug_ins: dict[str, Observer] = {}
        # A checkpoint's parts stay here for a plug-in that is loaded later, or never.
        self._parts: dict[str, Any] = {"epochs": 0, "identity": ""}
        if settings.policy.on_divergence != "log":
            self.rewind = self._make(_REWIND)
        if folder:
            self.use_folder(folder)
        for name in () if "all" in settings.mute else ("resumes", "diagnosis", "loop", "timing"):
            self.plug_in(name)

    def __del__(self) -> None:
        self.observers.tell("on_drop")

    def plug_in(self, name: str) -> Any:
        """The observer of that name, which is loaded if need be."""
        if name not in self._plug_ins:
            order, plug_in = list(_PLUG_INS), self._make(_PLUG_INS[name])
            plug_in.load_state_dict(self._parts)
            later = sum(other in self._plug_ins for other in order[order.index(name) :])
            self.observers.insert(len(list(self.observers)) - later, plug_in)
            self._plug_ins[name] = plug_in
        return self._plug_ins[name]

    def use_folder(self, folder: Path) -> None:
        self.folder = folder
        for name in _WITH_A_FOLDER:
            self.plug_in(name)

    def leave_folder(self) -> None:
        """Undoes `use_folder`, once it is closed."""
        self.folder = None
        for name in _WITH_A_FOLDER:
            self.observers.remove(self._plug_ins.pop(name))

    def add_output(self, name: str) -> None:
        """Like `plug_in`, for one with outputs, which a writer that is running cannot take."""
        if name not in self._plug_ins:
            self.plug_in(name)
            self.recorder.reopen_on_next_step()

    def start(self) -> None:
        """Opens the outputs now, unless only the first step can tell which are this rank's."""
        if self.guard.is_leader:
            self.open(may_raise=True)
            self.take_over_folder()
        else:
            self.guard.prepare(None)
            if "timing" in self._plug_ins:
                self.plug_in("timing").start()

    def open(self, may_raise: bool = False) -> None:
        if self.recorder.writer is None:
            self.recorder.open(may_raise)
            shutdown.after_fork(self)

    def step(
        self,
        loss: Scalar | None,
        scaling: Mapping[str, Scalar],
        update: Update,
        amendments: Sequence[Callable[[Measurement], None]] = (),
    ) -> tuple[Verdict, Any]:
        """Returns the verdict, and what the optimizer's own `step` returned."""
        guard, observers = self.guard, self.observers
        guard.follow_parameters()
        if not (self.has_stepped and self.recorder.is_ready):
            self.prepare()
        step = guard.pending.inputs(guard.first_step + guard.steps, loss, scaling)
        step.amendments = amendments
        if guard.steps % vitals.INTERVAL == 0:
            step.facts.vitals = vitals.take_vitals(guard.model)
            shutdown.watch_sigterm()
        try:
            if self.is_loaded:
                self.is_loaded = False
                observers.tell("on_load", step.number)
            if observers.methods["before_step"]:
                observers.tell("before_step", step)
            self.has_stepped = True
            verdict, result = (self.rewind or guard).step(step, self.recorder.ring, update)
        except BaseException as error:
            observers.tell("on_error", error)
            raise
        if observers.methods["after_step"]:
            observers.tell("after_step", step, verdict)
        return verdict, result

    def prepare(self) -> None:
        """Makes ready for a step, once the ranks are known."""
        files = None if self.guard.ranks.group is None else self.plug_in("files")
        self.open()
        if files:  # on every rank, and not by the dispatcher, since they share the first's identity
            files.claim()
        self.recorder.wait_if_ending()

    def findings(self, reread: bool) -> Any:
        """`None` if nothing is diagnosed."""
        diagnosis: Any = self._plug_ins.get("diagnosis")
        return diagnosis and diagnosis.findings(reread)

    def as_html(self) -> str | None:
        return cast("str | None", self._make(_AS_HTML))

    def take_over_folder(self) -> None:
        if "files" in self._plug_ins:
            self.plug_in("files").take_over()

    def close(self, timeout: float | None, may_raise: bool = True) -> bool:
        self.observers.tell("close")
        self.guard.model.running_stats.remove_hooks()
        if self.rewind:
            self.rewind.remove_hooks()
        return self.recorder.close(timeout, may_raise)

    def note_save(self) -> None:
        self.observers.tell("on_save", self.guard.first_step + self.guard.steps)

    def save(self, **replaced: Any) -> str:
        state, parts = self.guard.backend.read_state(), self._gather_parts() | replaced
        if self.rewind:
            parts |= self.rewind.state_dict()
        return checkpoint.encode(checkpoint.Saved(state, self.recorder.dropped, **parts))

    def load(self, saved: checkpoint.Saved | None) -> None:
        """`None` is a bare optimizer's checkpoint."""
        self.is_loaded = True
        # Whatever resumed the optimizer has loaded the model too, and perhaps in place.
        self.guard.model.running_stats.accept_current()
        if not saved:
            if self.rewind:
                self.rewind.load_state_dict(**self.rewind.state_dict())
        # Accelerate loads the state that it has just saved.
        elif checkpoint.encode(saved) != self.save(program=saved.program):
            self._load_parts(saved)
            self.guard.load_state(saved.state)
            self.recorder.dropped = saved.dropped
            if saved.rewind_history or saved.group_shares or self.rewind:
                self.rewind = self.rewind or self._make(_REWIND)
                self.rewind.load_state_dict(saved.rewind_history, saved.group_shares)
        elif saved.program != self._gather_parts().get("program"):  # the weights are others
            self._load_parts(saved)

    def forget_parent(self) -> object:
        """In a forked child. Returns what it has inherited and must not use."""
        if self.recorder.writer is None:
            return None
        self._parts, inherited = self._gather_parts(), self._plug_ins
        self._plug_ins, writer = {}, self.recorder.forget_writer()
        for plug_in in inherited.values():  # the parent's threads may have held their locks
            plug_in.close()
            self.observers.remove(plug_in)
        for name in inherited:
            self.plug_in(name)
        return inherited, writer

    def _load_parts(self, saved: checkpoint.Saved) -> None:
        parts: dict[str, Any] = {"epochs": saved.epochs, "program": saved.program}
        # A checkpoint that names no run leaves one that has begun as it is.
        if saved.identity or not self.has_stepped:
            parts["identity"] = saved.identity
            if self.has_stepped and saved.identity != self._gather_parts()["identity"]:
                self.recorder.finish_writing()
                self.observers.tell("on_new_run")
        self._parts |= parts
        for observer in self.observers:
            observer.load_state_dict(parts)

    def _gather_parts(self) -> dict[str, Any]:
        parts = dict(self._parts)
        for observer in self.observers:
            parts |= observer.state_dict()
        return parts

    def _make(self, path: str) -> Any:
        module, _, name = path.partition(":")
        return getattr(importlib.import_module(module), name)(weakref.proxy(self))
