"""The reports that `pymonitor run` ends with."""

import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pymonitor.diagnosis.names import Keys
from pymonitor.formats.run_folders import newest_runs
from pymonitor.formats.steps import FILE_NAME
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.records import SEVERITIES
from pymonitor.report import text
from pymonitor.report.diagnose import Report, make_report
from pymonitor.report.verdict import judge
from pymonitor.run.other_ranks import gather_findings

# A search over settings makes dozens of runs, whose reports would bury the one that matters.
_MAX_RUNS_IN_FULL = 3


class RunReport(NamedTuple):
    subject: str
    folder: Path
    report: Report


def make_reports(
    subjects: Mapping[RunFolder, str], began: float, say: Callable[[str], None]
) -> Iterator[RunReport]:
    # Wrappers that resumed one another have one run.
    for run, subject in {
        (run.home, run.identity): (run, subject) for run, subject in subjects.items()
    }.values():
        if folder := run.locate() or run.path:
            try:
                gather_findings(folder, began)
                yield RunReport(subject, folder, make_report(folder / FILE_NAME, Keys()))
            except (OSError, ValueError) as error:  # such as a folder that the program has removed
                say(f"could not make the report of {folder} ({error}).")


def describe_runs(runs: Sequence[RunReport]) -> str:
    """The worst run comes last, since the end is what a terminal shows."""
    width = min(shutil.get_terminal_size((100, 24)).columns, 100)
    brief, full = [], []
    for subject, folder, report in runs:
        worst = max((SEVERITIES.index(f.severity) for f in report.findings), default=0)
        if worst or len(runs) <= _MAX_RUNS_IN_FULL:
            path = folder if newest_runs(folder) == [folder] else folder / FILE_NAME
            command = f"pymonitor report {shlex.quote(str(path))}"
            heading = f"The report for {subject}, as `{command}` gives it:"
            full.append((worst, f"{heading}\n\n{text.as_text(report, width)}"))
        else:
            brief.append(f"{subject}, in {folder}: {judge(report).sentence}")
    full.sort(key=lambda entry: entry[0])
    parts = ["\n".join(brief), *(words for _, words in full)]
    return "\n" + "\n\n".join(filter(None, parts))
