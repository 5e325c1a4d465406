"""Collects the columns of a foreign log, and holds what is made of them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pymonitor.diagnosis.curve import Curve, Floats, Rows
from pymonitor.logs.columns import Column, Columns, Series
from pymonitor.logs.metrics import Metrics
from pymonitor.logs.names import ROLES, Keys, is_any_loss, is_score
from pymonitor.records import Severity

_MAX_COLUMNS = 200
# Note [Watched columns]: held-out losses and scores are never the curve, and must not make a long
# log slow to read. Past this many values, only what is not finite is kept of them.
WATCHED_VALUES = 5000


class Alarm(NamedTuple):
    """A line of console output that tells of trouble in words."""

    kind: str  # "nonfinite", "crash", or "unread" for a NaN that belongs to no known name
    text: str
    row: int
    step: float | None
    is_final: bool = False  # no finite loss follows


class Doubt(NamedTuple):
    """A reason not to trust the reading, with the way out."""

    severity: Severity
    step: float
    message: str
    quoted: str | None = None  # the log's own words in it. See Note [What is shared].


@dataclass
class Unread:
    """The lines of a log that could not be read, or not wholly."""

    count: int = 0
    rows: int = 0  # those of them that may have held a step, unlike a remark between the steps
    first: int = 0  # its number, from 1. Of a row, if there is one.
    unit: str = "line"  # what that number counts
    is_end_cut: bool = False  # as after a kill, or while the run writes. That line is not counted.

    def add(self, number: int, may_be_row: bool = True, unit: str = "line") -> None:
        if not (self.rows if may_be_row else self.count):
            self.first, self.unit = number, unit
        self.count += 1
        self.rows += may_be_row


@dataclass
class Fit:
    """One training of a model, such as a fold. `curve` includes the rows before a restart."""

    curve: Curve
    name: str = ""
    loss_name: str = "loss"
    nonfinite_losses: list[Series] = field(default_factory=list)  # other than the curve's
    peers: list[Series] = field(default_factory=list)  # losses with as good a claim to be it
    scores: list[Series] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    # These are only drawn, and hold nothing that a restart abandoned.
    rates: list[Series] = field(default_factory=list)
    metrics: list[Series] = field(default_factory=list)


@dataclass
class Log:
    """As it is read, `curve` has every row, those before a restart and of every fit included."""

    curve: Curve
    source: str  # what was read, in words
    fits: list[Fit]
    folder: Path | None = None  # of a run that pymonitor wrote
    doubts: list[Doubt] = field(default_factory=list)
    muted: tuple[str, ...] = ()
    rewinds: list[dict[str, Any]] = field(default_factory=list)  # as the steps recorded them
    unread: Unread = field(default_factory=Unread)
    other_losses: list[str] = field(default_factory=list)
    is_console: bool = False  # so any word before a number was taken for a name


class Table(Columns):
    def __init__(self, keys: Keys) -> None:
        super().__init__()
        self.keys = keys
        self.metrics = Metrics()
        self.names: dict[str, bool] = {}  # each that was met, and whether it may fill a role
        self.complaints: dict[str, str] = {}
        self.label_codes: dict[str, int] = {}  # the names of fits, which columns hold as numbers
        self.is_console = False
        self.alarms: list[Alarm] = []
        self.unread = Unread()
        self.wordy_steps: dict[str, dict[int, str]] = {}  # rows with no number, and their unit
        self.other_lines = 0  # of the commonest kind that has numbers and no loss
        self._ranks: dict[str, list[int]] = {role: [] for role in ROLES}
        self._watched: Counter[str] = Counter()

    def wants(self, name: str) -> bool:
        """Whether all of the column's values are wanted."""
        if name not in self.names:
            self.names[name] = self._admit(name)
            is_loss = not self.keys.loss and is_any_loss(name)
            if not self.names[name] and (is_loss or is_score(name)):
                self._watched[name] = WATCHED_VALUES * (len(self._watched) >= _MAX_COLUMNS)
        return self.names[name] or self._watched.get(name, WATCHED_VALUES) < WATCHED_VALUES

    def wants_nonfinite(self, name: str) -> bool:
        """See Note [Watched columns]."""
        return self.wants(name) or (
            name in self._watched and self._watched[name] < 2 * WATCHED_VALUES and is_any_loss(name)
        )

    def add(self, name: str, rows: Sequence[int] | Rows, values: Sequence[float] | Floats) -> None:
        super().add(name, rows, values)
        if name in self._watched:
            seen = self._watched[name]
            limit = WATCHED_VALUES * (1 if seen < WATCHED_VALUES else 2)
            self._watched[name] = min(seen + len(rows), limit)

    def replace(self, column: Column) -> None:
        self._parts.pop(column.name, None)
        self.add(*column)

    def complain(self, name: str, complaint: str) -> None:
        """It matters only if the column is chosen."""
        self.complaints.setdefault(name, complaint)

    def _admit(self, name: str) -> bool:
        """In a very wide table, a late column gets in only if it has the best name so far."""
        for role, ranks in self._ranks.items():
            rank = self.keys.rank(role, name)
            if rank is not None and (len(ranks) < _MAX_COLUMNS or rank > max(ranks)):
                ranks.append(rank)
                return True
        return False


def is_comment(line: str) -> bool:
    """Or the edge of a block of Markdown."""
    return line.lstrip().startswith(("#", "//", "```"))


def listed(names: Iterable[str], limit: int = 20) -> str:
    quoted = [repr(name[:60]) for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more
