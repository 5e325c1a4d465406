"""The batches behind a step, as `track` hands them to diagnosis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pymonitor.records import Finding
from pymonitor.tracking.contents import Contents

# The batches of this many steps show what ordinary inputs look like.
SAMPLED_STEPS = 8


class Tracer(Protocol):
    """See diagnosis/tracing/trace.py."""

    def start(self) -> None: ...
    def stop(self) -> None: ...
    def pause(self, is_paused: bool) -> None: ...
    def conclude(self) -> Finding | None: ...


class Source(NamedTuple):
    """A map-style data set, and how the loader makes a batch of its samples."""

    dataset: Any
    number: int  # the same for as long as the data set lives, and never used again
    has_workers: bool
    is_batched: bool  # by the loader
    collate: Callable[[Any], Any]
    keeps_order: bool  # whether row N is known to be the Nth sample drawn


@dataclass(slots=True)
class Batch:
    # The program's own arrays, which only the training thread may read or let go of.
    contents: Contents | None
    indices: Sequence[Any] | None = None
    source: Source | None = None
    is_one_sample: bool = False  # the loader does no batching
    is_on_host: bool = True
    copy: Contents | None = None  # for diagnosis, if the step was bad or among the first


@dataclass(slots=True)
class Delivery:
    """Waits in a queue until the step's record has reached diagnosis."""

    number: int  # as in the record's facts
    batches: list[Batch]
    saves_incidents: bool
    trace: Finding | None = None
    is_settled: bool = False  # the copies have been made, if any will be
