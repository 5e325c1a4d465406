"""All that `pymonitor run` or `watch` says, the report included. It imports no torch."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pymonitor.errors import raise_if_programs
from pymonitor.messages import FINDING_LISTENERS, FINDINGS_LOGGER, LOGGER
from pymonitor.run.options import Options

if TYPE_CHECKING:
    from pymonitor.outputs.run_folder import RunFolder
    from pymonitor.run.closing import RunReport


class Messages:
    """Attributes:
    reporting_pid: The process whose runs are to be reported. A forked child has its own.
    reports: Those that it has ended with.
    """

    def __init__(self, on_childs_first_run: Callable[[], None], options: Options) -> None:
        self._speaker = "pymonitor run" if options.way_in == "command" else "pymonitor.watch()"
        self._folder, self._logging_undone = options.folder, contextlib.ExitStack()
        self._stderr = sys.stderr  # a program may point `sys.stderr` at its own log
        self._handler = logging.StreamHandler(self._stderr)
        self._said: set[str] = set()
        self._subjects: dict[RunFolder, str] = {}
        self.reports: list[RunReport] = []
        self.began = time.time()
        self.reporting_pid, self._on_childs_first_run = os.getpid(), on_childs_first_run
        self._notifications = None
        if options.notify:
            from pymonitor.run.notifying import Notifications

            self._notifications = Notifications(options.notify, self.say)
            FINDING_LISTENERS.append(self._notifications.tell_finding)

    def say(self, text: str) -> None:
        """Once, and never through the program's own streams or logging."""
        self._write_once(f"{self._speaker}: {text}")

    def announce(self, subject: str, folder: Path, guards: bool) -> None:
        """A run that is killed gets no report, so its folder is named at the start."""
        verb = "guarding" if guards else "watching"
        self._write_once(f"{self._speaker} is {verb} {subject}, and records to {folder}")

    def show_logging(self) -> None:
        """The program's logging may lead to stdout or to its files, or may have turned ours off."""
        undone = self._logging_undone
        undone.callback(setattr, LOGGER, "propagate", LOGGER.propagate)
        undone.callback(LOGGER.removeHandler, self._handler)
        LOGGER.addHandler(self._handler)
        LOGGER.propagate = False
        for logger in (LOGGER, FINDINGS_LOGGER):
            undone.callback(setattr, logger, "disabled", logger.disabled)
            undone.callback(logger.setLevel, logger.level)
            logger.disabled = False
            logger.setLevel(logging.WARNING)

    def restore_logging(self) -> None:
        self._logging_undone.close()

    def report_at_exit(self, folder: "RunFolder", subject: str) -> None:
        """If the run has taken its folder by then, as a step or a crash makes it."""
        if self.reporting_pid != os.getpid():
            self.reporting_pid, self._subjects = os.getpid(), {}
            self._on_childs_first_run()
        self._subjects[folder] = subject
        if self._notifications and (path := folder.path or folder.home):
            self._notifications.follow(path)

    def note_shared_run(self, folder: Path | None) -> None:
        """On a rank that leaves the report to another."""
        if self._notifications and folder:
            self._notifications.name_run(folder)

    def say_nothing_trained(self, text: str, error: BaseException | None) -> None:
        self.say(text)
        if self._notifications:
            self._notifications.tell_nothing_trained(error)

    def end_notifications(self) -> None:
        if notifications := self._notifications:
            self._notifications = None
            FINDING_LISTENERS.remove(notifications.tell_finding)
            notifications.end()

    def report(self) -> bool:
        """Returns whether this process had any run."""
        self._describe(own := self._own_runs())
        return bool(own)

    def note_reported(self, notes: Path) -> None:
        """In a child, for the first process."""
        paths = [folder.locate() or folder.path for folder in self._subjects]
        with contextlib.suppress(OSError), notes.open("ab") as file:
            file.write(b"".join(os.fsencode(path) + b"\0" for path in paths if path))

    def report_children(self, notes: Path) -> bool:
        """A pool ends its workers before they can report. Returns whether any child has trained."""
        runs, reported = self._childrens_runs(), []
        with contextlib.suppress(OSError):
            reported = notes.read_bytes().split(b"\0")
        self._describe({r: s for r, s in runs.items() if os.fsencode(r.path or "") not in reported})
        return bool(runs)

    def make_reports(self, of_children: bool) -> list["RunReport"]:
        return self._reports_on(self._own_runs() or (self._childrens_runs() if of_children else {}))

    def _own_runs(self) -> dict["RunFolder", str]:
        return {folder: subject for folder, subject in self._subjects.items() if folder.path}

    def _childrens_runs(self) -> dict["RunFolder", str]:
        homes = []
        with contextlib.suppress(OSError):
            files = sorted(self._folder.rglob("steps.jsonl"))
            homes = [file.parent for file in files if file.stat().st_mtime >= self.began]
        if not homes:
            return {}
        from pymonitor.outputs.run_folder import RunFolder

        return {RunFolder.found_at(home): "a child process" for home in homes}

    def _reports_on(self, subjects: dict["RunFolder", str]) -> list["RunReport"]:
        with self._saying_failure():
            if subjects:
                from pymonitor.run.closing import make_reports

                return list(make_reports(subjects, self.began, self.say))
        return []

    def _describe(self, subjects: dict["RunFolder", str]) -> None:
        if reports := self._reports_on(subjects):
            from pymonitor.run.closing import describe_runs

            self.reports = reports
            with self._saying_failure():
                self._write(describe_runs(reports))

    @contextlib.contextmanager
    def _saying_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise_if_programs(error)
            self.say(f"could not make the report ({error!r}).")

    def _write_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._write(text)

    def _write(self, text: str) -> None:
        try:
            self._stderr.write(f"{text}\n")
            self._stderr.flush()
        except Exception as error:  # such as a closed pipe
            raise_if_programs(error)
