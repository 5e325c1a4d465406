"""The options of `pymonitor run` and of `watch`."""

import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pymonitor.policy import Policy, WayIn, as_flag

POLICY_FIELDS = ("max_norm", "on_spike", "on_divergence")  # those that findings advise


class Options(NamedTuple):
    folder: Path
    guards: bool = False
    traces: bool = False
    is_named_by_clock: bool = False  # so the ranks have yet to agree on the folder
    policy: Policy = Policy()
    mute: tuple[str, ...] = ()
    notify: tuple[str, ...] = ()  # a command's words
    way_in: WayIn = "command"
    block_thread: int | None = None  # the one that has entered the block

    def watch_command(self, command: Sequence[str]) -> list[str]:
        """`command` is a Python interpreter, then a script or `-m` and a module."""
        python, *program = command
        flags = ["--guard"] * self.guards + ["--trace"] * self.traces
        for name in POLICY_FIELDS:
            if (value := getattr(self.policy, name)) != getattr(Policy, name):
                flags.append(f"{as_flag(name)}={value}")
        flags += [f"--mute={code}" for code in self.mute]
        flags += [f"--notify={shlex.join(self.notify)}"] * bool(self.notify)
        return [python, "-m", "pymonitor", "run", f"--log-dir={self.folder}", *flags, *program]


def new_folder(name: str) -> Path:
    # A sweep starts several in the same second.
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return Path("pymonitor-runs", f"{name}-{stamp}").absolute()


def usable_folder(text: str) -> Path:
    """Now, and not after an hour of loading data. It is made only when there is a step."""
    if not text or "://" in text:
        raise ValueError(f"must be a local folder, not {text!r}")
    folder = Path(text).expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ValueError(f"{nearest} is not a folder that can be written to")
    return folder
