"""Brings what the other ranks found in their batches into the first rank's report.

It goes through files, since the program may have ended its process group by then.
"""

import time
from dataclasses import replace
from pathlib import Path

from pymonitor.diagnosis.finding import in_order
from pymonitor.formats import findings as findings_file

# Every rank would say the same of the rest.
_ABOUT_SAMPLES = ("bad_samples", "flaky_loader")
_PATIENCE_SECONDS = 2.0


def gather_findings(folder: Path, since: float) -> None:
    """`since` is when the program began, as a run that it resumed has older files."""
    own, observed, _ = findings_file.load(folder)

    def written() -> set[int]:
        files = findings_file.saved_in(folder).items()
        return {rank for path, rank in files if rank and path.stat().st_mtime >= since}

    blamed = {rank for finding in own for rank in finding.evidence.get("ranks", ()) if rank}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not blamed <= written() and time.monotonic() < deadline:
        time.sleep(0.05)
    theirs = [
        replace(f, message=f"On rank {rank}: {f.message}", evidence={**f.evidence, "ranks": [rank]})
        for rank in sorted(set(findings_file.saved_in(folder).values()) - {0})
        for f in findings_file.load(folder, rank).findings
        if f.code in _ABOUT_SAMPLES
    ]
    if news := [finding for finding in theirs if finding not in own]:
        findings_file.save(folder, in_order(own + news), observed + news)
