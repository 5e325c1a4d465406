"""How long a close waits for the outputs."""

import math
import threading
import time
from collections.abc import Callable

DEFAULT_TIMEOUT = 10.0
# Another thread or a signal handler can move the deadline, so a wait looks at it this often.
_SECONDS_BETWEEN_LOOKS = 0.1
# A job that is still alive this long after SIGTERM was not being ended by it.
_SIGTERM_GRACE_SECONDS = 120.0

_last_sigterm = -math.inf


class CloseTimeout:
    """It starts again whenever an output takes a record, unless the program was told to stop."""

    def __init__(self, seconds: float | None, is_renewable: bool = True) -> None:
        self._seconds, self._is_renewable = seconds, is_renewable
        self.deadline = deadline_after(seconds)

    def renew(self) -> None:
        now = time.monotonic()
        is_terminating = now < _last_sigterm + _SIGTERM_GRACE_SECONDS
        if self._is_renewable and now < self.deadline and not is_terminating:
            self.deadline = deadline_after(self._seconds)

    def end_within(self, seconds: float) -> None:
        self._is_renewable = False
        self.deadline = min(self.deadline, deadline_after(seconds))

    def wait_for(self, wait: Callable[[float], bool], extra_seconds: float = 0) -> bool:
        """`wait` is like `Event.wait`. Returns whether it came true in time."""
        while (left := self.deadline + extra_seconds - time.monotonic()) > 0:
            if wait(min(left, _SECONDS_BETWEEN_LOOKS)):
                return True
        return wait(0)


def note_sigterm() -> None:
    global _last_sigterm
    _last_sigterm = time.monotonic()


def deadline_after(timeout: float | None) -> float:
    longest = threading.TIMEOUT_MAX / 2
    return time.monotonic() + (longest if timeout is None else min(timeout, longest))
