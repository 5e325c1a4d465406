"""Brings what the other ranks found in their batches into the first rank's report.

It goes through files, since the program may have ended its process group by then.
"""

import time
from dataclasses import replace
from pathlib import Path

from pymonitor.diagnosis.finding import in_order
from pymonitor.formats import findings as findings_file
from pymonitor.formats.steps import FILE_NAME

# Every rank would say the same of the rest.
_ABOUT_SAMPLES = ("bad_samples", "flaky_loader")
_PATIENCE_SECONDS = 2.0


def folder_of_rank(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}"


def gather_findings(folder: Path, since: float) -> None:
    """`since` is when this run began, as the folder may have held another."""
    own = findings_file.load(folder)

    def is_written(path: Path) -> bool:
        return path.exists() and path.stat().st_mtime >= since

    blamed = {rank for finding in own for rank in finding.evidence.get("ranks", ()) if rank}
    awaited = [folder_of_rank(folder, rank) / findings_file.NAME for rank in blamed]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not all(map(is_written, awaited)) and time.monotonic() < deadline:
        time.sleep(0.05)
    theirs = []
    for path in sorted(filter(is_written, folder.glob(f"rank-*/{findings_file.NAME}"))):
        if path.with_name(FILE_NAME).exists():  # it trains a model of its own
            continue
        rank = int(path.parent.name.removeprefix("rank-"))
        theirs += [
            replace(
                f, message=f"On rank {rank}: {f.message}", evidence={**f.evidence, "ranks": [rank]}
            )
            for f in findings_file.load(path.parent)
            if f.code in _ABOUT_SAMPLES
        ]
    if theirs:
        findings_file.save(folder, in_order(own + theirs))
