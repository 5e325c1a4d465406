"""One process under `pymonitor run`, from before the program's first line to the report.

Nothing here imports torch or NumPy, since a program may first set the variables that they read.
"""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pymonitor.messages import FINDINGS_LOGGER, LOGGER
from pymonitor.outputs.progress_stats import ProgressStats
from pymonitor.run.patches import Patches

if TYPE_CHECKING:
    from pymonitor.outputs.run_folder import RunFolder
    from pymonitor.run.watcher import Watcher


class Options(NamedTuple):
    folder: Path
    guards: bool = False
    traces: bool = False
    is_named_by_clock: bool = False  # so the ranks have yet to agree on the folder

    def watch_command(self, command: Sequence[str]) -> list[str]:
        """`command` is a Python interpreter, then a script or `-m` and a module."""
        python, *program = command
        flags = ["--guard"] * self.guards + ["--trace"] * self.traces
        return [python, "-m", "pymonitor", "run", f"--log-dir={self.folder}", *flags, *program]


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._stderr = sys.stderr  # a program may point `sys.stderr` at its own log
        self._handler = logging.StreamHandler(self._stderr)
        self._said: set[str] = set()
        self._folders: dict[RunFolder, list[ProgressStats]] = {}
        self._subjects: dict[RunFolder, str] = {}
        self._began = time.time()
        self._first_pid = self._reporting_pid = os.getpid()
        self._watcher: Watcher | None = None
        self._could_watch = True
        self._ending: BaseException | None = None
        self._patches = Patches(self)

    def begin(self) -> None:
        self._patches.apply()

    def note_ending(self, error: BaseException | None) -> None:
        """`error` is what ended the program, unless it ran to its end."""
        self._ending = error
        if self._watcher:
            self._watcher.keep_optimizers()

    def look_back(self) -> None:
        """It must come before the exit handler that closes every recorder."""
        if self._watcher and self._reporting_pid == os.getpid():
            self._watcher.look_at_unfinished_step(self._ending)

    def end(self) -> None:
        self._patches.undo()
        if self._watcher:
            self._watcher.close()
        self._report(self._ending)
        if self._handler in LOGGER.handlers:
            LOGGER.removeHandler(self._handler)
            LOGGER.propagate = True
            for logger in (LOGGER, FINDINGS_LOGGER):
                logger.setLevel(logging.NOTSET)

    def __reduce__(self) -> tuple[Any, ...]:
        return _watch_spawned_child, (self.options,)

    def find_watcher(self) -> "Watcher | None":
        if self._watcher is None:
            try:
                from pymonitor.run.watcher import Watcher

                self._watcher = Watcher(self)
            except Exception as error:  # such as a module of the program's that hides one we need
                self._patches.undo()
                self._could_watch = False
                self.say(f"cannot watch this program ({error!r}).")
        return self._watcher

    def say(self, text: str) -> None:
        """Once, and never through the program's own streams or logging."""
        self._write_once(f"pymonitor run: {text}")

    def announce(self, subject: str, folder: Path, guards: bool) -> None:
        """A run that is killed gets no report, so its folder is named at the start."""
        verb = "guarding" if guards else "watching"
        self._write_once(f"pymonitor run is {verb} {subject}, and records to {folder}")

    def show_messages(self) -> None:
        """The program's logging may lead to stdout or to its files, or may have turned ours off."""
        LOGGER.addHandler(self._handler)
        LOGGER.propagate = LOGGER.disabled = FINDINGS_LOGGER.disabled = False
        LOGGER.setLevel(logging.WARNING)
        FINDINGS_LOGGER.setLevel(logging.INFO)

    def report_at_exit(self, folder: "RunFolder", tally: ProgressStats, subject: str) -> None:
        """The tally shows whether there were steps."""
        if self._reporting_pid != os.getpid():
            from multiprocessing.util import Finalize

            # A child leaves through os._exit(), past atexit, and its parent's runs are not its own.
            Finalize(None, self.look_back, exitpriority=1)
            Finalize(None, self.end, exitpriority=-1)
            self._reporting_pid, self._folders = os.getpid(), {}
        self._folders.setdefault(folder, []).append(tally)
        self._subjects[folder] = subject

    def _report(self, ending: BaseException | None) -> None:
        if self._reporting_pid != os.getpid():
            return
        folders = [folder for folder, tallies in self._folders.items() if any(map(str, tallies))]
        if folders and ending:
            how = repr(ending) if isinstance(ending, SystemExit) else type(ending).__name__
            self.say(f"the program ended with {how}. The report covers its training until then.")
        if folders:
            self._describe({folder: self._subjects[folder] for folder in folders})
        has_stepped = folders or (self._watcher and self._watcher.has_seen_training)
        would_know = self._could_watch and self._first_pid == os.getpid()
        if would_know and not (has_stepped or self._has_a_child_recorded()):
            text = "saw no step of a torch.optim.Optimizer, so there is nothing to report."
            hint = " If another command does the training, put `pymonitor run` before that."
            self.say(text if ending else text + hint)

    def _describe(self, subjects: dict["RunFolder", str]) -> None:
        try:
            from pymonitor.run.closing import describe_runs

            self._write(describe_runs(subjects, self._began))
        except Exception as error:
            self.say(f"could not make the report ({error!r}).")

    def _has_a_child_recorded(self) -> bool:
        with contextlib.suppress(OSError):
            files = self.options.folder.rglob("steps.jsonl")
            return any(file.stat().st_mtime >= self._began for file in files)
        return False

    def _write_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._write(text)

    def _write(self, text: str) -> None:
        with contextlib.suppress(Exception):  # such as a closed pipe
            self._stderr.write(f"{text}\n")
            self._stderr.flush()


def _watch_spawned_child(options: Options) -> None:
    """It may be a rank, or only a loader's worker, which has nothing to report."""
    session = Session(options)
    session._first_pid = session._reporting_pid = 0
    session.begin()
