"""Checks of where each rank spends its time, one a file.

They conclude on threads of their own, which make no call to a device and no collective.
"""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from pymonitor.backends.measurement import StepInputs
from pymonitor.backends.verdict import Verdict
from pymonitor.diagnosis import registry
from pymonitor.errors import suppress_ours
from pymonitor.events import Observer
from pymonitor.guard.monitor import Monitor
from pymonitor.telemetry.output import Output


class TimingChecks(Observer):
    activity = "looking for hangs and slow ranks"

    def __init__(self, monitor: Monitor) -> None:
        modules = registry.load("timing", monitor.settings.mute)
        self._hang = modules["hang"].Watch(monitor) if "hang" in modules else None
        self._slow = modules["slow_rank"].Watch(monitor) if "slow_rank" in modules else None

    def start(self) -> None:
        """Not when it is made, as it also is in a copy, or in a loader's forked worker."""
        if self._hang:
            with suppress_ours(Exception):  # the first step tries again, and says what failed
                self._hang.start()

    def open_outputs(self, may_raise: bool) -> Sequence[Output]:
        self.start()
        return ()

    def before_waiting(self) -> None:
        """For a caller that waits for the other ranks before the step begins."""
        if self._slow:
            self._slow.before_step()

    def before_step(self, step: StepInputs) -> None:
        if self._slow:
            self._slow.before_step()

    def after_step(self, step: StepInputs, verdict: Verdict) -> None:
        if self._hang:
            self._hang.after_step(step.number)
        if self._slow:
            self._slow.after_step(step)

    def close(self) -> None:
        for watch in filter(None, (self._slow, self._hang)):
            watch.close()

    def on_drop(self) -> None:
        for watch in filter(None, (self._slow, self._hang)):
            watch.drop()


def expect_steps(folder: Path, muted: Collection[str] = ()) -> None:
    """For a program that has made an optimizer, and gets its `Monitor` only at the first step."""
    if hang := registry.load("timing", muted).get("hang"):
        with suppress_ours(Exception):
            hang.expect_steps(folder)


def expect_no_steps() -> None:
    """Undoes `expect_steps`."""
    if hang := sys.modules.get(f"{__name__}.hang"):
        hang.expect_no_steps()
