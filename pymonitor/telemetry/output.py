"""What every destination of records has in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from pymonitor.records import StepRecord
from pymonitor.telemetry.threads import allow_signals


class Output(Protocol):
    """A destination. Once it is set up, only its own thread calls it.

    One that holds the run's folder also has a `release`, which the writer calls once all of our
    own outputs have closed.
    """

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
        allow_signals()
        self._function(records[0])
