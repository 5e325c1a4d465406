"""Shows how the findings on a corpus of recorded runs differ between two commits.

A line begins with - or + for a finding that went or came, with ! for another severity, with ~ for
other evidence or words, and with > for another verdict. The exit status is 1 if there is any.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.findings import corpus, difference
from pymonitor import _rule

ROOT = Path(__file__).parents[2]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a commit, or a built checkout if csrc has changed since")
    parser.add_argument("new", nargs="?", default=str(ROOT), help="the same (this checkout)")
    parser.add_argument("--parts", nargs="*", choices=corpus.PARTS, default=list(corpus.PARTS))
    parser.add_argument("--logs", nargs="+", type=Path, default=[], help="further logs")
    parser.add_argument("--verdicts", action="store_true", help="compare the verdicts too")
    parser.add_argument("--runs", type=Path, default=Path("build"), help="the cache (%(default)s)")
    return parser.parse_args()


@contextlib.contextmanager
def checkout(version: str) -> Iterator[Path]:
    """A commit borrows this checkout's build of the rule, which is all that a report needs."""
    if Path(version, "pymonitor").is_dir():
        yield Path(version).resolve()
        return
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", version, "pymonitor"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        shutil.copy(_rule.__file__, Path(folder, "pymonitor"))
        yield Path(folder)


def answers(version: str, logs: list[Path], verdicts: bool) -> dict[str, difference.Answer]:
    command = [sys.executable, str(Path(__file__).with_name("ask.py"))]
    with checkout(version) as tree:
        printed = subprocess.check_output(
            [*command, "--verdicts"] if verdicts else command,
            input="\n".join(str(log.resolve()) for log in logs).encode(),
            env={**os.environ, "PYTHONPATH": str(tree)},
        )
    return json.loads(printed)


def main() -> int:
    arguments = parse_arguments()
    logs = [*corpus.logs(arguments.runs, arguments.parts), *arguments.logs]
    old, new = (answers(each, logs, arguments.verdicts) for each in (arguments.old, arguments.new))
    marks: Counter[str] = Counter()
    for log in old:
        if lines := list(difference.lines(old[log], new[log])):
            print(os.path.relpath(log), *lines, sep="\n  ")
            marks.update(line[0] for line in lines)
    findings = sum(len(answer["findings"]) for answer in old.values())
    print(f"{len(logs)} logs had {findings} findings. Differences: {dict(marks) or 'none'}.")
    return int(bool(marks))


if __name__ == "__main__":
    sys.exit(main())
