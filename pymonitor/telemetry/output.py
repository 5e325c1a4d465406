"""What every destination of records has in common."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol

from pymonitor.messages import say
from pymonitor.records import StepRecord


class Output(Protocol):
    """A destination. Once it is set up, only its own thread calls it."""

    name: str
    # How many records one call of `write` may be given. If it raises, all of them count as missed.
    batch_size: int = 1024

    def write(self, records: Sequence[StepRecord]) -> None:
        raise NotImplementedError

    def write_leftovers(self, step: int, metrics: Mapping[str, float]) -> None:
        """Takes metrics that were logged after the last step."""
        return

    def close(self) -> None:
        return


class Sink(Output):
    batch_size = 1

    def __init__(self, function: Callable[[StepRecord], object]) -> None:
        self.name = f"the sink {getattr(function, '__qualname__', type(function).__name__)}"
        self._function = function

    def write(self, records: Sequence[StepRecord]) -> None:
        self._function(records[0])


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


def is_output_thread() -> bool:
    """Whether a sink or `on_finding` is calling, which must not wait for itself or a device."""
    return threading.current_thread().name.startswith("pymonitor: ")
