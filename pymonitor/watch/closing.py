"""The reports that `pymonitor run` ends with."""

import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from pymonitor.diagnosis.offline import make_report
from pymonitor.formats.logs.names import Keys
from pymonitor.records import SEVERITIES
from pymonitor.report import text
from pymonitor.report.verdict import judge
from pymonitor.watch.other_ranks import gather_findings

# A search over settings makes dozens of runs, whose reports would bury the one that matters.
_MAX_RUNS_IN_FULL = 3


def describe_runs(subjects: Mapping[Path, str], began: float) -> str:
    """The worst run comes last, since the end is what a terminal shows."""
    width = min(shutil.get_terminal_size((100, 24)).columns, 100)
    brief, full = [], []
    for folder, subject in subjects.items():
        try:
            gather_findings(folder, began)
            report = make_report(folder, Keys())
        except (OSError, ValueError) as error:  # such as a folder that the program has removed
            brief.append(f"pymonitor run: could not make the report of {folder} ({error}).")
            continue
        worst = max((SEVERITIES.index(f.severity) for f in report.findings), default=0)
        if worst or len(subjects) <= _MAX_RUNS_IN_FULL:
            command = f"pymonitor report {shlex.quote(str(folder))}"
            heading = f"The report for {subject}, as `{command}` gives it:"
            full.append((worst, f"{heading}\n\n{text.as_text(report, width)}"))
        else:
            brief.append(f"{subject}, in {folder}: {judge(report).sentence}")
    full.sort(key=lambda entry: entry[0])
    parts = ["\n".join(brief), *(words for _, words in full)]
    return "\n" + "\n\n".join(filter(None, parts))
