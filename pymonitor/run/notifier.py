"""The process that runs the command of `--notify`. `notifying` starts it, and writes to it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

# So that a command that hangs does not keep back the later notifications for good.
_SECONDS_FOR_A_COMMAND = 60.0
_LONGEST_MESSAGE = 2**20


def serve(channel: socket.socket, directory: str, command: Sequence[str]) -> None:
    """Until the training process has shut the channel, or has died."""
    runs: dict[str, None] = {}
    ending = None
    while packet := channel.recv(_LONGEST_MESSAGE):
        if (message := json.loads(packet))["event"] == "run":
            runs[message["run"]] = None
        elif message["event"] == "no_run":
            ending = _ending_before_steps(message["exception"])
        else:
            _notify(command, directory, {**message, "run": next(iter(runs), message["run"])})
    if runs and not ending:
        from pymonitor.report.all_clear import Status  # late, as in `_ending_of`

        endings, by_gravity = [_ending_of(Path(run)) for run in runs], get_args(Status)
        ending = max(endings, key=lambda each: by_gravity.index(each["status"]))
    if ending:
        _notify(command, directory, {"event": "ending", **ending})


def _ending_before_steps(exception: str | None) -> dict[str, Any]:
    if exception is None:
        return _ending("finished", "unclear", "The program has ended, and no step was seen.", None)
    state = "killed" if exception == "KeyboardInterrupt" else "crashed"
    return _ending(state, "failed", f"The program ended with {exception} before any step.", None)


def _ending_of(folder: Path) -> dict[str, Any]:
    # Only now, so that the process stays small for as long as the training goes on.
    from pymonitor.diagnosis.names import Keys
    from pymonitor.formats.steps import FILE_NAME
    from pymonitor.report.diagnose import make_report
    from pymonitor.report.shared import shared_report
    from pymonitor.report.verdict import judge

    try:
        report = shared_report(make_report(folder / FILE_NAME, Keys()))
    except (OSError, ValueError):
        message = "The program has ended, and its run's folder could not be read."
        return _ending("unknown", "unclear", message, str(folder))
    status, sentence, advice = judge(report)
    return _ending(report.ending.state, status, f"{sentence} {advice}", str(folder))


def _ending(state: str, status: str, message: str, run: str | None) -> dict[str, Any]:
    return {"state": state, "status": status, "message": message, "run": run}


def _notify(command: Sequence[str], directory: str, message: dict[str, Any]) -> None:
    line = f"{json.dumps(message)}\n".encode()
    try:
        subprocess.run(
            command, input=line, cwd=directory, timeout=_SECONDS_FOR_A_COMMAND, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        # Not the error's own text, which has the arguments, and those may hold a token.
        status = getattr(error, "returncode", None)
        why = f"exit status {status}" if status else type(error).__name__
        with contextlib.suppress(OSError):
            print(f"pymonitor run: the command of --notify failed ({why}).", file=sys.stderr)


if __name__ == "__main__":
    # A scheduler sends it to every process of the job, and that ending is the one to tell of.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if not os.fork():
        serve(socket.socket(fileno=sys.stdin.fileno()), sys.argv[1], sys.argv[2:])
    os._exit(0)
