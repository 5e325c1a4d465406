"""What pymonitor says through `logging`."""

import contextlib
import logging

LOGGER, FINDINGS_LOGGER = logging.getLogger("pymonitor"), logging.getLogger("pymonitor.findings")


def say(text: str, level: int = logging.WARNING, logger: logging.Logger = LOGGER) -> None:
    """With stderr closed, `logging` raises while it reports its own failure."""
    with contextlib.suppress(Exception):
        logger.log(level, "%s", text)
