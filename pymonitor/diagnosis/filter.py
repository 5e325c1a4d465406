"""Which findings the user wants, and whom to tell of them."""

from collections import deque
from collections.abc import Callable, Iterable

from pymonitor.messages import say
from pymonitor.records import Finding
from pymonitor.telemetry import threads


class FindingFilter:
    def __init__(self, on_finding: Callable[[Finding], object] | None, mute: Iterable[str]) -> None:
        self.muted = tuple(mute)
        self.is_off = "all" in self.muted
        self._on_finding = on_finding
        self._untold: deque[Finding] = deque()
        self._has_failed = False

    def add(self, finding: Finding) -> None:
        if self._on_finding:
            self._untold.append(finding)

    def tell(self) -> None:
        """It runs the user's code, so hold no lock."""
        while self._on_finding:
            try:
                finding = self._untold.popleft()
            except IndexError:
                return
            threads.allow_signals()
            try:
                self._on_finding(finding)
            except BaseException as error:  # even sys.exit() must not end diagnosis
                if not self._has_failed:
                    say(f"pymonitor: on_finding raised {error!r}. Training goes on.")
                self._has_failed = True

    def tell_on_another_thread(self, timeout: float) -> None:
        if self._untold:
            threads.start("on_finding", self.tell).join(timeout)
