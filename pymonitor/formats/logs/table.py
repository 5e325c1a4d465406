"""Collects the columns of a foreign log, then picks out the loss, the norm and the step."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pymonitor.formats.curve import Curve, Floats, Rows
from pymonitor.formats.logs.names import Keys, is_held_out

_MAX_COLUMNS = 200
_OPTIONS = {"loss": "--loss-key", "grad_norm": "--grad-norm-key", "step": "--step-key"}


@dataclass
class Log:
    """`curve` has every row, those before a restart included."""

    curve: Curve
    source: str  # what was read, in words
    folder: Path | None = None  # of a run that pymonitor wrote
    layer_norms: dict[int, dict[str, Any]] = field(default_factory=dict)


class Column(NamedTuple):
    name: str
    rows: Rows
    values: Floats


class Table:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self._names: dict[str, bool] = {}
        self._wanted = 0
        self._parts: dict[str, list[tuple[Rows, Floats]]] = defaultdict(list)
        self._complaints: dict[str, str] = {}

    def wants(self, name: str) -> bool:
        if name not in self._names:
            self._names[name] = self._wanted < _MAX_COLUMNS and self.keys.wants(name)
            self._wanted += self._names[name]
        return self._names[name]

    def add(self, name: str, rows: Sequence[int] | Rows, values: Sequence[float] | Floats) -> None:
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop)
        if len(rows):
            self._parts[name].append((np.asarray(rows, np.intp), np.asarray(values, np.float64)))

    def complain(self, name: str, complaint: str) -> None:
        """It matters only if the column is chosen."""
        self._complaints.setdefault(name, complaint)

    def to_log(self, kind: str) -> Log:
        loss, norm = self._choose("loss"), self._choose("grad_norm")
        if not (main := loss or norm):
            raise ValueError(self._no_loss(kind))
        step, epoch = self._choose("step", main), self._choose("epoch", main)
        columns = {"step": np.arange(len(main.rows), dtype=np.float64)}
        if epoch:
            columns["epoch"] = _latest(epoch, main.rows)
        if step:
            columns["step"] = _latest(step, main.rows)
            _count_across_epochs(columns, main.values)
        if loss:
            columns.update(loss=loss.values, has_loss=np.ones(len(loss.rows)))
        if norm:
            columns.update(_aligned_norms(norm, main, step))
        chosen = {"loss": loss, "gradient norm": norm, "step": step}
        said = ", ".join(f"{role} from {c.name!r}" for role, c in chosen.items() if c)
        others = [name for name in self._candidates("loss") if loss and name != loss.name]
        also = f" (other losses: {_listed(others)})" if others else ""
        return Log(
            Curve(columns), f"{kind}: {said}{'' if step else ', steps counted from 0'}{also}"
        )

    def _candidates(self, role: str) -> dict[str, int]:
        ranks = {name: self.keys.rank(role, name) for name in {**self._parts, **self._complaints}}
        return {name: rank for name, rank in ranks.items() if rank is not None}

    def _choose(self, role: str, main: Column | None = None) -> Column | None:
        """The best name among the columns that are about as full as the fullest."""
        ranks = self._candidates(role)
        columns = [self._column(name) for name in ranks]
        if main:
            counting = [_counting(column, is_whole=role == "step") for column in columns]
            columns = [c for c in counting if np.ptp(c.values) > 0 or len(main.rows) == 1]
            columns = [c for c in columns if c.name not in (main.name, "")]
        if not columns:
            if given := self.keys.given(role):
                raise ValueError(
                    f"no usable column is named {given!r} ({_OPTIONS[role]}). The names are "
                    f"{_listed(self._names)}"
                )
            return None
        enough = 0.6 * min(max(len(c.rows) for c in columns), len(main.rows) if main else np.inf)
        best = max(columns, key=lambda c: (len(c.rows) >= enough, ranks[c.name], len(c.rows)))
        if best.name in self._complaints:
            raise ValueError(self._complaints[best.name])
        is_too_rare = main and role == "step" and 2 * len(best.rows) < len(main.rows)
        return None if is_too_rare and not self.keys.step else best

    def _column(self, name: str) -> Column:
        parts = self._parts.get(name) or [(np.zeros(0, np.intp), np.zeros(0))]
        rows, values = map(np.concatenate, zip(*parts, strict=True))
        order = rows.argsort(kind="stable")
        return Column(name, rows[order], values[order])

    def _no_loss(self, kind: str) -> str:
        if not self._names:
            return (
                f"read as {kind}, it has no named numbers. If it is a training log, give --pattern "
                "a regular expression with the groups (?P<loss>...) and (?P<step>...)"
            )
        held_out = any(is_held_out(name) and "loss" in name.lower() for name in self._names)
        return (
            f"read as {kind}, it has no values for a training loss"
            f"{', only for a held-out one' * held_out}. Choose one of its names with --loss-key: "
            f"{_listed(self._names)}"
        )


def _counting(column: Column, is_whole: bool) -> Column:
    """Its values that can be steps or epochs, or no name if it is not such a column."""
    values = column.values
    fits = (np.abs(values) < 2**53) & (values == np.floor(values) if is_whole else True)
    if fits.sum() <= len(fits) / 2:
        return Column("", column.rows[:0], np.zeros(1))
    return Column(column.name, column.rows[fits], values[fits])


def _latest(column: Column, rows: Rows) -> Floats:
    """Its value on each row, or on the last row before that which has one."""
    picks: Rows = (column.rows.searchsorted(rows, "right") - 1).clip(0)
    return column.values[picks]


def _aligned_norms(norm: Column, main: Column, step: Column | None) -> dict[str, Floats]:
    """A norm on a row of its own belongs to the nearest loss of the same step."""
    values, has = np.full(len(main.rows), np.nan), np.zeros(len(main.rows))
    steps = _latest(step, main.rows) if step else None
    last = len(norm.rows) - 1
    after = norm.rows.searchsorted(main.rows).clip(0, last)
    for picks in ((after - 1).clip(0), after):
        rows = norm.rows[picks]
        if step and steps is not None:
            matches = _latest(step, rows) == steps
        else:
            matches = (rows >= main.rows) & (rows < np.append(main.rows[1:], np.inf))
        values[matches], has[matches] = norm.values[picks][matches], 1
    return {"grad_norm": values, "has_grad_norm": has}


def _count_across_epochs(columns: dict[str, Floats], losses: Floats) -> None:
    """A counter that starts again with each epoch is no restart."""
    steps = columns["step"]
    drops = np.flatnonzero(np.diff(steps) < 0) + 1
    if not drops.size:
        return
    if len(drops) > max(len(steps) * 0.9, 1):  # sorted with the newest first
        raise ValueError("its steps run backwards. Sort the rows by step, oldest first")
    if "epoch" in columns:
        is_new_epoch = columns["epoch"][drops] > columns["epoch"][drops - 1]
    else:
        # A run that starts again also has its first loss again.
        with np.errstate(all="ignore"):
            carries_on = abs(losses[drops] - losses[drops - 1]) < abs(losses[drops] - losses[0])
        is_new_epoch = (steps[drops] <= steps[0]) & (carries_on.mean() > 0.5)
    offsets = np.zeros(len(steps))
    offsets[drops] = is_new_epoch * (steps[drops - 1] + (steps[drops] == 0) * (steps[1] - steps[0]))
    columns["step"] = steps + offsets.cumsum()


def _listed(names: Iterable[str]) -> str:
    listed = [repr(name[:60]) for name in names]
    return ", ".join(listed[:20]) + (f" and {len(listed) - 20} more" if len(listed) > 20 else "")
