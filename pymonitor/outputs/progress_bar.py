"""The progress bar, which must never be what ends a run."""

import logging
import sys
from typing import Any

from tqdm.std import TqdmDefaultWriteLock, tqdm  # type: ignore[attr-defined]

from pymonitor.messages import FINDINGS_LOGGER, LOGGER


class _Bar(tqdm):  # type: ignore[type-arg]
    # Only its lock for threads. Making the one for processes would fix their start method.
    _lock = TqdmDefaultWriteLock.th_lock


class ProgressBar:
    def __init__(self, title: str | None, total: int | None) -> None:
        stream = _Stderr()
        self._bar = _Bar(
            desc=title,
            total=total,
            file=stream,
            unit="batch",
            miniters=1,
            dynamic_ncols=True,
            # A log file keeps every redraw.
            mininterval=0.2 if stream.isatty() or "ipykernel" in sys.modules else 10,
        )
        for logger in (LOGGER, FINDINGS_LOGGER):
            logger.addFilter(self._clear_line)

    def show(self, batches_done: int, figures: str) -> None:
        self._bar.set_postfix_str(figures, refresh=False)
        self._bar.update(batches_done - self._bar.n)

    def close(self) -> None:
        for logger in (LOGGER, FINDINGS_LOGGER):
            logger.removeFilter(self._clear_line)
        self._bar.close()

    def _clear_line(self, record: logging.LogRecord) -> bool:
        """So that a warning does not run on from the bar. It takes no lock, which a step needs."""
        self._bar.clear(nolock=True)
        return True


class _Stderr:
    """It may be closed, broken or home-made. An error inside tqdm would leave its lock held."""

    def __init__(self) -> None:
        self._stream = sys.stderr
        self.encoding = getattr(self._stream, "encoding", None)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._stream  # how tqdm.write finds the bars to clear

    def write(self, text: str) -> None:
        self._try("write", text)

    def flush(self) -> None:
        self._try("flush")

    def isatty(self) -> bool:
        return bool(self._try("isatty"))

    def fileno(self) -> Any:
        return self._try("fileno")

    def _try(self, method: str, *arguments: str) -> Any:
        try:
            return getattr(self._stream, method)(*arguments)
        except Exception:  # even a signal handler's, which would leave the lock held
            return None
