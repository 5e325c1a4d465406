"""The options of `pymonitor run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Options(NamedTuple):
    folder: Path
    guards: bool = False
    traces: bool = False
    is_named_by_clock: bool = False  # so the ranks have yet to agree on the folder

    def watch_command(self, command: Sequence[str]) -> list[str]:
        """`command` is a Python interpreter, then a script or `-m` and a module."""
        python, *program = command
        flags = ["--guard"] * self.guards + ["--trace"] * self.traces
        return [python, "-m", "pymonitor", "run", f"--log-dir={self.folder}", *flags, *program]
