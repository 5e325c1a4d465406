"""Prints what a version of pymonitor says of each log that is named on the standard input.

It runs against any commit, so it uses the command and nothing else.
"""

import contextlib
import io
import json
import sys

from pymonitor.cli import main


def report(*arguments: str) -> str:
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        main(["report", *arguments])
    return out.getvalue()


def answer(log: str, wants_text: bool) -> dict[str, object]:
    findings = json.loads(report(log, "--json"))["findings"]
    # The first two paragraphs are the verdict, and what was read.
    opening = report(log).split("\n\n")[:2] if wants_text else []
    return {"findings": findings, "opening": [" ".join(part.split()) for part in opening]}


if __name__ == "__main__":
    logs = sys.stdin.read().splitlines()
    json.dump({log: answer(log, "--verdicts" in sys.argv) for log in logs}, sys.stdout)
