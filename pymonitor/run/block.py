"""`watch`, which is `pymonitor run` for a block."""

import itertools
import os
import threading
from pathlib import Path

from pymonitor.diagnosis.finding import in_order
from pymonitor.outputs.attempt import is_control_flow
from pymonitor.records import Finding, Findings
from pymonitor.report import notebook
from pymonitor.report.diagnose import Report
from pymonitor.run.closing import RunReport
from pymonitor.run.options import Options, new_folder, usable_folder
from pymonitor.run.session import Session

_NO_REPORT = "There is no report: no step was seen, or another rank has recorded the steps."

_changing_patches = threading.Lock()
_folders_named: set[Path] = set()


def watch(
    guard: bool = False, trace: bool = False, log_dir: str | os.PathLike[str] | None = None
) -> "Watch":
    """Watches whatever trains in a `with` block, as `pymonitor run` watches a program.

    The model, the optimizer and the loader may have been made before the block.

    Args:
        guard: Whether to skip or clip bad updates.
        trace: Whether to name the line that makes a NaN, which is slower.
        log_dir: The run's folder. Without it, each block gets a new one in `pymonitor-runs`.
    """
    for name, value in (("guard", guard), ("trace", trace)):
        if not isinstance(value, bool):
            raise TypeError(
                f"{name} must be True or False, not a {type(value).__name__}. watch() finds the "
                "model and the optimizer by itself"
            )
    try:
        return Watch(guard, trace, None if log_dir is None else usable_folder(os.fspath(log_dir)))
    except ValueError as error:
        raise ValueError(f"log_dir: {error}") from None


class Watch:
    """Each time that it is entered is a run. A notebook shows the report on the latest."""

    def __init__(self, guards: bool, traces: bool, folder: Path | None) -> None:
        self._guards, self._traces, self._folder = guards, traces, folder
        # For each block that is open, its session and whether it has begun that itself.
        self._open: list[tuple[Session, bool]] = []
        self._runs: list[RunReport] = []

    def __enter__(self) -> "Watch":
        with _changing_patches:
            if outer := Session.current:
                outer.messages.say("is watching already, so the settings of watch() are left out.")
                self._open.append((outer, False))
                return self
            folder, is_new = self._folder or _unused_folder(), self._folder is None
            options = Options(folder, self._guards, self._traces, is_new, way_in="block")
            session = Session(options._replace(block_thread=threading.get_ident()))
            try:
                session.begin_block()
            except BaseException:
                session.end_block()
                raise
            self._open.append((session, True))
        return self

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> None:
        session, is_own = self._open.pop()
        if not is_own:
            self._runs = session.make_reports()
            return
        with _changing_patches:
            try:
                if error is not None and not is_control_flow(error):
                    session.note_ending(error)
            finally:
                self._runs = session.end_block()

    def findings(self) -> list[Finding]:
        """What diagnosis has found in the block, or so far if that is still running."""
        reports = self._reports().values()
        return Findings(in_order([finding for report in reports for finding in report.findings]))

    def __repr__(self) -> str:
        return notebook.as_text(reports) if (reports := self._reports()) else _NO_REPORT

    def _repr_html_(self) -> str | None:
        return notebook.as_html(reports) if (reports := self._reports()) else None

    def _reports(self) -> dict[str, Report]:
        runs = self._open[-1][0].make_reports() if self._open else self._runs
        subjects = [run.subject for run in runs]
        return {
            subject if subjects.count(subject) == 1 else f"{subject} ({place})": report
            for place, (subject, _, report) in enumerate(runs, 1)
        }


def _unused_folder() -> Path:
    """Blocks can follow one another within a second."""
    first = new_folder("watch")
    others = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
    folder = next(f for f in itertools.chain([first], others) if f not in _folders_named)
    _folders_named.add(folder)
    return usable_folder(str(folder))
