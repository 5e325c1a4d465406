"""endings.jsonl, which says when each attempt at a run began and how it ended.

docs/reference.md describes it.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from pymonitor.formats import own_files

NAME = "endings.jsonl"
FORMAT = "pymonitor.endings"
VERSION = 1
SIGNATURE = f'"{FORMAT}"'.encode()
# A live run renews the file's time this often, which is all that another machine can see of it.
HEARTBEAT_SECONDS = 30.0

How = Literal["finished", "exception", "interrupted", "terminated"]


@dataclass(frozen=True)
class Start:
    time: float
    machine: str
    pid: int
    ranks: int = 0  # of the job, if they all share the run
    memory_limit: int = 0


@dataclass(frozen=True)
class End:
    """A field that is not known is empty."""

    time: float
    how: str  # a `How`
    began: float = 0.0  # the time of its start, on the rank that wrote that
    rank: int = 0
    steps: int = 0  # in this attempt
    exception: str = ""
    text: str = ""
    file: str = ""
    line: int = 0
    # The batch in hand.
    indices: list[Any] = field(default_factory=list)
    is_in_loader: bool = False
    validation_batches: int = 0  # that had been fetched, if it came during a validation
    batch_bytes: int = 0
    most_batch_bytes: int = 0  # of the earlier batches
    largest_samples: list[Any] = field(default_factory=list)
    largest_over_median: float = 0.0
    assumes_order: bool = False  # that the rows are in the order of the indices
    # Side by side, at steps that lie ever further apart.
    memory_steps: list[int] = field(default_factory=list)
    host_bytes: list[int] = field(default_factory=list)
    device_bytes: list[int] = field(default_factory=list)


@dataclass
class Attempt:
    start: Start
    ends: list[End]


@dataclass
class Endings:
    attempts: list[Attempt] = field(default_factory=list)
    renewed: float = 0.0  # when the file was last touched
    damage: str | None = None  # why it cannot be used, in words


def append(folder: Path, event: Start | End) -> None:
    fields = {key: value for key, value in asdict(event).items() if value}
    line = {"event": "start" if isinstance(event, Start) else "end", **fields}
    header = {"format": FORMAT, "version": VERSION}
    own_files.append_objects(folder / NAME, SIGNATURE, header, [line])


def saved_in(folder: Path) -> list[Path]:
    return own_files.saved_as(folder / NAME, SIGNATURE)


def load(folder: Path) -> Endings:
    """A folder of an earlier release has no attempts."""
    for path in saved_in(folder)[:1]:
        try:
            with path.open("rb") as file:
                if json.loads(file.readline())["version"] > VERSION:
                    return Endings(damage=f"{NAME} is from a newer release of pymonitor")
                return Endings(_attempts(_events(file)), path.stat().st_mtime)
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            return Endings(damage=f"{NAME} could not be read")
    return Endings()


def _attempts(events: Iterator[Start | End]) -> list[Attempt]:
    attempts: list[Attempt] = []
    for event in events:
        if isinstance(event, Start):
            attempts.append(Attempt(event, []))
            continue
        # A wrapper may be closed after another has resumed its run.
        own = (each for each in reversed(attempts) if event.began in (0, each.start.time))
        if event.how in get_args(How) and (attempt := next(own, None)):
            attempt.ends.append(event)
    return attempts


def _events(lines: Iterator[bytes]) -> Iterator[Start | End]:
    """It passes over a torn line, and a field that is unknown or of the wrong type."""
    for text in lines:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            line = json.loads(text)
            blank = {"start": Start(0.0, "", 0), "end": End(0.0, "")}[line["event"]]
            fields = {
                key: line[key] if _is_like(key, line.get(key), usual) else usual
                for key, usual in vars(blank).items()
            }
            yield type(blank)(**fields)  # type: ignore[misc]


def _is_like(key: str, value: Any, usual: Any) -> bool:
    if type(value) is not type(usual):
        return False
    if type(value) is list:
        kinds = ("", 0) if key in ("indices", "largest_samples") else (0,)
        return all(any(_is_like("", item, kind) for kind in kinds) for item in value)
    return type(value) is str or abs(value) < 2**53
