"""What pymonitor says through `logging`."""

import logging
import threading
from collections.abc import Hashable

from pymonitor.errors import raise_if_programs

LOGGER, FINDINGS_LOGGER = logging.getLogger("pymonitor"), logging.getLogger("pymonitor.findings")


def say(text: str, level: int = logging.WARNING, logger: logging.Logger = LOGGER) -> None:
    try:
        logger.log(level, "%s", text)
    except Exception as error:  # with stderr closed, `logging` raises as it reports its own failure
        raise_if_programs(error)


class WarnOnce:
    """Warns of each trouble once, since a full disk is still full on the next step."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._lock = threading.Lock()

    def warn_once(self, trouble: Hashable, message: str) -> None:
        with self._lock:
            is_new = trouble not in self._seen
            self._seen.add(trouble)
        if is_new:
            say(message)
