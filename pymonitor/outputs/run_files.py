"""The plug-in that gives a run its folder and its identity. See Note [A run finds its folder]."""

import contextlib
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pymonitor import _native
from pymonitor.backends import devices
from pymonitor.backends.measurement import StepInputs
from pymonitor.distributed.collectives import job_rank, world_size
from pymonitor.errors import suppress_ours
from pymonitor.events import Observer
from pymonitor.formats import run_folders, settings
from pymonitor.guard import shutdown
from pymonitor.guard.monitor import Monitor
from pymonitor.outputs import run_settings
from pymonitor.outputs.attempt import (
    Attempt,
    fail_latest,
    failure_in,
    has_any_begun,
    is_control_flow,
)
from pymonitor.outputs.run_folder import RunFolder, check_writable
from pymonitor.outputs.steps_file import StepsFile
from pymonitor.records import IDENTITY_LENGTH
from pymonitor.telemetry.output import Output
from pymonitor.telemetry.writer import closing_writers

_all: "weakref.WeakSet[RunFiles]" = weakref.WeakSet()


class RunFiles(Observer):
    """Attributes:
    writes: Whether this rank writes the steps. Only the first of a group does.
    """

    activity = "looking after the run's folder"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._guard = monitor, monitor.guard
        self.folder, self.made_at = RunFolder(), time.time()
        self.writes = self._has_begun = False
        # The one that is going on. A list, which the writer can hold without holding this.
        self._attempt: list[Attempt] = []
        _all.add(self)

    def open_outputs(self, may_raise: bool) -> list[Output]:
        guard, folder, self.writes = self._guard, self._monitor.folder, False
        leader = job_rank(guard.optimizer) if guard.ranks.leader is None else guard.ranks.leader
        self._attempt = attempts = list[Attempt]()
        self.folder.home = home = folder / f"rank-{leader}" if folder and leader else folder
        if not (home and guard.is_leader):
            return []
        try:
            check_writable(home)
        except OSError as error:
            trouble = f"cannot write to log_dir {home}: {error}"
            if may_raise:
                raise type(error)(trouble) from error
            message = f"pymonitor {trouble}. Training goes on without it."
            self._monitor.recorder.warnings.warn_once("folder", message)
            return []
        # Protobuf is slow to load, and the other ranks do not need it.
        from pymonitor.outputs.tensorboard import EventFile

        self.writes = True
        steps = StepsFile(self.folder, self._monitor.settings.mute, lambda: _finish(attempts))
        return [steps, EventFile(self.folder)]

    def before_step(self, step: StepInputs) -> None:
        if not self.folder.is_settled:
            self.claim()
        for attempt in self._attempt:
            attempt.steps = steps = attempt.steps + 1
            if not steps & (steps - 1):  # at each power of two
                attempt.note_memory(devices.allocated_bytes(self._guard.model.parameters.device))

    def on_crash(self, error: BaseException) -> None:
        if not is_control_flow(error):  # which is a crash only if it ends the program
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """A run that fails before its first step gets its folder too, or an older would be read."""
        is_crash = isinstance(failure_in(error), Exception) and self.folder.identity is not None
        if is_crash and self.writes and not (self._has_begun or self._attempt):
            with suppress_ours(OSError):
                self.folder.claim()
                self._begin_attempt()
        for attempt in self._attempt:
            attempt.fail(error)

    def close(self) -> None:
        if not self.writes:
            _finish(self._attempt)
            self.folder.is_settled = False

    on_drop = close

    def claim(self) -> None:
        """It waits for a step, since until then a checkpoint may say which run this is."""
        folder = self.folder
        if folder.is_settled and self._attempt:
            return
        try:
            if self.writes and folder.home:
                wait_for_writers_leaving(folder.home)
                self._find_identity(folder.home)
                with suppress_ours(OSError):  # the outputs try again, and report it
                    folder.claim()
        finally:  # the other ranks are waiting
            if not (self._has_begun or self._monitor.has_stepped):
                self._share_identity()
        self._has_begun = folder.is_settled = True
        self._begin_attempt()

    def take_over(self) -> None:
        """A wrapper that this one replaces, as in a notebook, may never be closed.

        If it does step again, it finds its own run.
        """
        if not (self.writes and (home := self.folder.home)):
            return
        for other in list(_all):
            if other is not self and other._has_begun and other.folder.is_at(home):
                with contextlib.suppress(ReferenceError):  # it has been dropped
                    if other in other._monitor.observers and other._monitor.recorder.writer:
                        other._monitor.recorder.finish_writing()
                        other.folder.release()

    def state_dict(self) -> dict[str, Any]:
        return {"identity": self.folder.identity}

    def load_state_dict(self, parts: Mapping[str, Any]) -> None:
        folder = self.folder
        if "identity" in parts and not (parts["identity"] == folder.identity and folder.is_settled):
            if self._has_begun:
                self._monitor.recorder.finish_writing()
            folder.resume(parts["identity"])

    def _begin_attempt(self) -> None:
        if not self.folder.home:
            return
        _finish(self._attempt)
        guard, monitor = self._guard, self._monitor

        def facts(error: BaseException) -> dict[str, Any]:
            known = [observer.facts_of_crash(error) for observer in monitor.observers]
            return next(filter(None, known), {})

        self._attempt[:] = [attempt := Attempt(self.folder, job_rank(guard.optimizer), facts)]
        if self.writes:
            is_whole_job = (group := guard.ranks.group) is not None and group.size() == world_size()
            attempt.begin(world_size() if is_whole_job else 0)
            with suppress_ours(Exception):  # a resumed run keeps those that it was started with
                if (path := self.folder.locate()) and not settings.saved_in(path):
                    params = guard.model.parameters.tensors
                    settings.save(path, run_settings.gather(guard.optimizer, params))

    def _find_identity(self, home: Path) -> None:
        """Of a run whose checkpoint had none."""
        if self.folder.identity is None and self._guard.steps:
            losses = _native.GuardState(self._guard.backend.read_state()).losses
            kept = [losses.min, losses.max] if losses.count else []
            self.folder.identity = run_folders.find_without_identity(home, kept)

    def _share_identity(self) -> None:
        folder, ranks = self.folder, self._guard.ranks
        if ranks.group is not None and not self._guard.backend.is_capturing():
            own = (folder.identity or "").encode().ljust(IDENTITY_LENGTH)
            folder.identity = bytes(ranks.from_leader(own)).decode().strip() or folder.identity
            folder.is_shared = True


def wait_for_writers_leaving(home: Path) -> None:
    """Such as that of an optimizer which was just dropped."""
    for writer in closing_writers():
        files = (output for output in writer.own_outputs if isinstance(output, StepsFile))
        if any(file.folder.is_at(home) for file in files):
            writer.wait_until_released()


def _finish(attempts: list[Attempt]) -> None:
    for attempt in attempts:
        attempt.finish()


def _record_failure(error: BaseException) -> None:
    for files in list(_all):
        with contextlib.suppress(ReferenceError):  # it has been dropped
            if not has_any_begun(files.made_at):
                files.fail(error)
    fail_latest(error)


shutdown.on_failure.append(_record_failure)
