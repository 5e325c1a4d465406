"""The training process's side of `--notify`. It imports no torch.

A process of its own, `notifier`, runs the command. So a slow command costs the training nothing,
and a run that is killed outright still has its ending told.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pymonitor.errors import suppress_ours
from pymonitor.records import Finding, as_shared

# A job's or a container's end would take the notifier with it, so a program that ends waits.
_SECONDS_FOR_THE_ENDING = 30.0


class Notifications:
    def __init__(self, command: Sequence[str], say: Callable[[str], None]) -> None:
        self._say, self._environment = say, dict(os.environ)
        self._arguments = [
            sys.executable,
            "-m",
            f"{__package__}.notifier",
            str(Path.cwd()),
            *command,
        ]
        self._shared_run: str | None = None
        # By process, since a forked child has runs and an ending of its own.
        self._channels: dict[int, socket.socket] = {}
        self._locks: dict[int, threading.RLock] = {}

    def tell_finding(self, finding: Finding) -> None:
        """It goes to other people's servers. See Note [What is shared]."""
        if finding.severity != "info":
            names, shared = ("severity", "code", "step", "message"), as_shared(finding)
            fields = {name: getattr(shared, name) for name in names}
            self._send({"event": "finding", **fields, "run": self._shared_run})

    def follow(self, folder: Path) -> None:
        """The ending is then told from that folder."""
        self._send({"event": "run", "run": str(folder)})

    def name_run(self, folder: Path) -> None:
        """For the findings of a rank whose ending another tells."""
        self._shared_run = str(folder)

    def tell_nothing_trained(self, error: BaseException | None) -> None:
        self._send({"event": "no_run", "exception": error and type(error).__name__})

    def end(self) -> None:
        if channel := self._channels.pop(os.getpid(), None):
            with channel, contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_WR)
                channel.settimeout(_SECONDS_FOR_THE_ENDING)
                channel.recv(1)

    def _send(self, message: dict[str, Any]) -> None:
        pid, is_sent = os.getpid(), False
        with suppress_ours(OSError), self._locks.setdefault(pid, threading.RLock()):
            if pid not in self._channels:
                self._channels[pid] = self._start()
            flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
            is_sent = self._channels[pid].send(json.dumps(message).encode(), flags) > 0
        if not is_sent:
            self._say("could not pass a notification on to the command of --notify.")

    def _start(self) -> socket.socket:
        """It returns at once, as the notifier forks so as not to be a child of the program's."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            subprocess.run(
                self._arguments,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd=Path(__file__).parents[2],  # where no module of the program's hides one of ours
                env=self._environment,
                start_new_session=True,
                check=False,
            )
        return ours
