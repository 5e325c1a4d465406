"""Finds the log in a folder."""

import itertools
import re
from pathlib import Path

from pymonitor.formats.steps import FILE_NAME

_BY_PREFERENCE = (
    FILE_NAME,
    "trainer_state.json",
    "*tfevents*",
    "metrics.csv",
    "*.jsonl",
    "*.csv",
    "*.log",
)
_DEPTH = 3


def find_log(folder: Path) -> list[Path]:
    """One file, or the event files of one run in order."""
    for depth, pattern in itertools.product(range(_DEPTH + 1), _BY_PREFERENCE):
        files = sorted(path for path in folder.glob("*/" * depth + pattern) if path.is_file())
        if not files:
            continue
        if "tfevents" in pattern and len({file.parent for file in files}) == 1:
            return files
        if all(re.fullmatch(r"checkpoint-\d+", file.parent.name) for file in files):
            files.sort(key=lambda file: int(file.parent.name.partition("-")[2]))
            files = list({file.parent.parent: file for file in files}.values())  # each run's last
        if len(files) == 1:
            return files
        choices = dict.fromkeys(str(file.parent if depth else file) for file in files)
        raise ValueError(
            f"{folder} holds several logs. Name one of them: {', '.join(list(choices)[:10])}"
        )
    raise ValueError(f"{folder} holds no log: nothing in it is named {', '.join(_BY_PREFERENCE)}")
