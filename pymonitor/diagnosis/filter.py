"""Which findings the user wants, and whom to tell of them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from pymonitor.messages import say
from pymonitor.records import CODES, Finding


class FindingFilter:
    def __init__(
        self, on_finding: Callable[[Finding], object] | None, mute: str | Iterable[str]
    ) -> None:
        if not (on_finding is None or callable(on_finding)):
            raise TypeError("on_finding must be a callable that takes a Finding, or None")
        if not isinstance(mute, Iterable):
            raise TypeError(f'mute must be finding codes or "all", not {mute!r}')
        codes = [mute] if isinstance(mute, str) else list(mute)
        if unknown := [code for code in codes if code not in (*CODES, "all")]:
            known = ", ".join(CODES)
            raise ValueError(f'mute takes "all" or the codes {known}, not {unknown[0]!r}')
        self.muted = tuple(codes)
        self.is_off = "all" in codes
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
            try:
                self._on_finding(finding)
            except BaseException as error:  # even sys.exit() must not end diagnosis
                if not self._has_failed:
                    say(f"pymonitor: on_finding raised {error!r}. Training goes on.")
                self._has_failed = True

    def tell_on_another_thread(self, timeout: float) -> None:
        if self._untold:
            thread = threading.Thread(target=self.tell, name="pymonitor: on_finding", daemon=True)
            thread.start()
            thread.join(timeout)
