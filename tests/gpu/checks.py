"""Runs commands one after another, each within its time, and sums them up in a table."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

_SECONDS_TO_EXIT = 4
_LINES_OF_A_FAILURE = 25
PYTEST_SUMMARY = r"^\.*(\d+ (?:passed|failed|error|deselected).*?) in \d"


@dataclass(frozen=True)
class Check:
    name: str
    seconds: float  # the checks after it share what it leaves, or make up what it overruns
    command: Sequence[object]
    expects: str = PYTEST_SUMMARY  # it fails without a match, and the matches go in the table
    env: Mapping[str, str] = field(default_factory=dict)
    is_prerequisite: bool = False  # it may take all the time, since nothing runs without it
    is_shown: bool = False
    excuse: str = ""  # for a check of the machine, whose failure says nothing about pymonitor


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    seconds: float = 0
    detail: str = ""


def run_checks(
    checks: Sequence[Check], logs: Path, cwd: Path, env: Mapping[str, str], patience: float = 1
) -> Iterator[Outcome]:
    logs.mkdir(parents=True, exist_ok=True)
    end = time.monotonic() + patience * sum(check.seconds for check in checks)
    is_blocked = False
    for index, check in enumerate(checks):
        if is_blocked:
            yield Outcome(check.name, "not run")
            continue
        share = check.seconds / sum(later.seconds for later in checks[index:])
        limit = (end - time.monotonic()) * (1 if check.is_prerequisite else share)
        log = logs / (re.sub(r"\W+", "-", check.name) + ".log")
        print(f"== {check.name}", flush=True)
        outcome = _run(check, log, cwd, env, limit)
        lines = log.read_text(errors="replace").splitlines()
        if outcome.status != "ok":
            print(*lines[-_LINES_OF_A_FAILURE:], f"(all of it is in {log})", sep="\n", flush=True)
            is_blocked = check.is_prerequisite
        elif check.is_shown:
            print(*lines, sep="\n", flush=True)
        is_excused = check.excuse and outcome.status != "ok"
        yield replace(outcome, status="UNUSABLE", detail=check.excuse) if is_excused else outcome


def table(title: str, outcomes: Sequence[Outcome]) -> str:
    rows = (f"{o.name:<22} {o.status:<9} {o.seconds:4.0f} s  {o.detail}".rstrip() for o in outcomes)
    return "\n".join(["", title, *rows])


def _run(check: Check, log: Path, cwd: Path, env: Mapping[str, str], limit: float) -> Outcome:
    began = time.monotonic()
    # A file, because a pipe would stay open for as long as any stray child lives.
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                list(map(str, check.command)),
                cwd=cwd,
                env={**env, **check.env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(check.name, "FAILED", detail=f"{check.command[0]}: {error.strerror}")
    try:
        exit_code = process.wait(limit)
    except subprocess.TimeoutExpired:
        return Outcome(check.name, "TIMED OUT", time.monotonic() - began)
    finally:
        _end_group(process)
    text = log.read_text(errors="replace")
    matches = re.findall(check.expects, text, re.MULTILINE)
    detail = ", ".join(matches) or text.strip().rpartition("\n")[2]
    status = "ok" if exit_code == 0 and matches else "FAILED"
    return Outcome(check.name, status, time.monotonic() - began, detail[:100])


def _end_group(process: subprocess.Popen) -> None:
    # Gently at first, so that torchrun ends its ranks, which have groups of their own.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_EXIT)
        os.killpg(process.pid, signal.SIGKILL)
