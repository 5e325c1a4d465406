"""A run as columns, which is all that the detectors see of it."""

import contextlib
import functools
import struct
from array import array
from collections import UserDict
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from operator import iconcat, itemgetter
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from pymonitor.formats.steps import NORM_INTERVAL
from pymonitor.records import ACTIONS, REASONS

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Rows = NDArray[np.intp]

# The fields of steps.jsonl that are numbers.
_NUMBERS = (
    *("step", "loss", "grad_norm", "time", "tokens", "epoch", "batches", "samples", "length"),
    *("wait", "seconds", "clip_coef", "hooks", "anomaly", "memory", "device_memory"),
    *("drifted", "compared", "drift", "shared_input"),
    *("lost_share", "lost_at_lr", "below_initial_lr"),
)
_DETAILS = (
    *("nonfinite", "layer", "ranks", "hooked", "param_norms", "rewind"),
    *("drifted_most", "lost_dtype", "lost_most"),
)
_CODES: dict[str, dict[Any, int]] = {
    "action": {name: code for code, name in enumerate(ACTIONS)},
    "reason": {name: code for code, name in enumerate(REASONS)},
}

_NOT_TAKEN: Floats = np.empty(0)

LayerField = Literal["param_norms", "weight_norms", "update_ratios"]


class LayerMap(NamedTuple):
    """A figure of each parameter over time, with NaN where it is missing or was NaN."""

    steps: list[int]
    names: list[str]  # in the optimizer's order
    values: Floats  # a row for each name, and a column for each step


class _Snapshot(NamedTuple):
    """One step's figure for each parameter. It is compact, since a long run has many."""

    time: float  # tells it from an abandoned attempt at the same step
    names: tuple[str, ...]
    values: NDArray[np.float32]


class _TakenColumns(UserDict[str, Floats]):
    """Some rows of other columns. Each is copied when it is first used, and most never are."""

    def __init__(self, source: Mapping[str, Floats], rows: slice | Flags | Rows) -> None:
        super().__init__()
        self._source, self._rows = source, rows
        self.data = dict.fromkeys(source, _NOT_TAKEN)

    def __getitem__(self, name: str) -> Floats:
        if self.data[name] is _NOT_TAKEN:
            self.data[name] = self._source[name][self._rows]
        return self.data[name]


@dataclass
class Curve:
    """A missing value is NaN, so `has_loss` and `has_grad_norm` tell it from a NaN that was logged.

    Attributes:
        columns: By their names in steps.jsonl. `lr` is the highest of the groups' rates.
        details: By step, what does not fit in a column.
        is_guarded: Whether pymonitor wrote the log, and had a say in the steps.
    """

    columns: MutableMapping[str, Floats]
    details: dict[int, dict[str, Any]] = field(default_factory=dict)
    is_guarded: bool = False

    def __len__(self) -> int:
        return len(self.columns.get("step", ()))

    def __getitem__(self, name: str) -> Floats:
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan)

    def has(self, name: str) -> Flags:
        if name in ("loss", "grad_norm"):
            return np.equal(self[f"has_{name}"], 1)
        return np.isfinite(self[name])

    def is_nonfinite(self, name: str) -> Flags:
        return self.has(name) & ~np.isfinite(self[name])

    def where(self, name: str, value: str) -> Flags:
        """The rows with this action or reason."""
        return np.equal(self[name], _CODES[name][value])

    @property
    def is_watched(self) -> bool:
        """Whether `pymonitor run` wrote the log without `--guard`."""
        return "scaler_skipped" in self.columns

    def epoch_starts(self) -> Rows:
        """An epoch that is logged as a fraction ends where that reaches a whole number."""
        return np.flatnonzero(np.abs(np.diff(np.ceil(self["epoch"]))) > 0) + 1

    def step_seconds(self) -> Floats:
        on_host = np.diff(self["time"], prepend=np.nan)
        return np.where(self.has("seconds"), self["seconds"], on_host)

    def step_at(self, row: int | np.integer[Any]) -> int:
        return int(self.columns["step"][row])

    def is_scheduled(self, step: int) -> bool:
        """Whether its layers were measured by the schedule, and not for a spike alone.

        Under `pymonitor run` the schedule starts again wherever the program was resumed.
        """
        return step % NORM_INTERVAL == 0 or "weight_norms" in self.details.get(step, ())

    def by_layer(self, name: LayerField, at_most: int | None = None) -> LayerMap:
        """On the steps that recorded it, or on an even choice of `at_most` of them."""
        # A short stretch of a long run still has the details of it all.
        known: Any = self["step"].tolist() if len(self) < len(self.details) else self.details
        rows = np.flatnonzero(
            np.isin(self["step"], [step for step in known if name in self.details.get(step, ())])
        )
        times = np.nan_to_num(self["time"][rows])
        snapshots: list[tuple[int, _Snapshot]] = [
            (step, self.details[step][name])
            for step, time in zip(map(self.step_at, rows), times, strict=True)
            if self.details[step][name].time == time
        ]
        if at_most and len(snapshots) > at_most:
            picks = np.linspace(0, len(snapshots) - 1, at_most).round().astype(int)
            snapshots = [snapshots[pick] for pick in picks]
        lists = {id(snapshot.names): snapshot.names for _, snapshot in snapshots}
        names = list(dict.fromkeys(name for listed in lists.values() for name in listed))
        place = {name: row for row, name in enumerate(names)}
        places = {key: np.array([place[name] for name in listed]) for key, listed in lists.items()}
        values = np.full((len(names), len(snapshots)), np.nan)
        for column, (_, snapshot) in enumerate(snapshots):
            values[places[id(snapshot.names)], column] = snapshot.values
        return LayerMap([step for step, _ in snapshots], names, values)

    def take(self, rows: slice | Flags | Rows) -> "Curve":
        if isinstance(rows, np.ndarray) and rows.dtype == bool and rows.all():
            rows = slice(None)  # views, since a long run's columns are large
        return Curve(_TakenColumns(self.columns, rows), self.details, self.is_guarded)

    def copy(self) -> "Curve":
        """It keeps no other curve's columns alive."""
        columns = {name: column.copy() for name, column in self.columns.items()}
        return Curve(columns, self.details, self.is_guarded)

    def keep(self, rows: Flags) -> None:
        """Like `take`, but in place. Curves that were taken from this one must be copied first."""
        for name in () if rows.all() else self.columns:
            self.columns[name] = self.columns[name][rows]

    @classmethod
    def join(cls, parts: Sequence["Curve"]) -> "Curve":
        names = dict.fromkeys(name for part in parts for name in part.columns)
        columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
        details = {step: detail for part in parts for step, detail in part.details.items()}
        return cls(columns, details, is_guarded="scaler_skipped" not in columns)

    @classmethod
    def of_steps(cls, rows: Sequence[Mapping[str, Any]]) -> "Curve":
        """From the objects of steps.jsonl."""
        in_all, fuller = _shared_fields(rows)
        fuller_rows = [rows[place] for place in fuller]
        present = set(in_all).union(*fuller_rows)

        def values_of(name: str) -> Sequence[Any]:
            return in_all.get(name) or [row.get(name) for row in rows]

        columns = {}
        for name in present.intersection(_NUMBERS):
            if name in in_all:
                columns[name] = _floats(in_all[name])
            else:
                columns[name] = np.full(len(rows), np.nan)
                columns[name][fuller] = _floats([row.get(name) for row in fuller_rows])
            if name in ("loss", "grad_norm"):
                columns[f"has_{name}"] = np.ones(len(rows))
                if np.isnan(columns[name]).any():
                    columns[f"has_{name}"][:] = [value is not None for value in values_of(name)]
        if "lr" in present:
            columns["lr"] = _highest_rates(values_of("lr"))
        for name, codes in _CODES.items():
            columns[name] = _encode(values_of(name), codes)
        if "unguarded" in present:
            columns["scaler_skipped"] = 1.0 * (columns["action"] == ACTIONS.index("skip"))
        details: dict[int, dict[str, Any]] = {}
        for name in present.intersection(_DETAILS):
            for row in rows if name in in_all else fuller_rows:
                if name in row:
                    details.setdefault(int(row["step"]), {}).update(_summarize(name, row[name]))
        for name in present.intersection(get_args(LayerField)):
            for row in rows if name in in_all else fuller_rows:
                if row.get(name):
                    details.setdefault(int(row["step"]), {})[name] = _snapshot(row, row[name])
        return cls(columns, details, is_guarded="scaler_skipped" not in columns)


class CurveBuilder:
    """Like `Curve.join`, for a run so long that its parts and their sum cannot both be held."""

    def __init__(self) -> None:
        self._columns: dict[str, array[float]] = {}
        self._details: dict[int, dict[str, Any]] = {}
        self._rows = 0

    def add(self, part: Curve) -> None:
        for name, values in part.columns.items():
            self._filled(name).frombytes(values.tobytes())
        self._details.update(part.details)
        self._rows += len(part)

    def build(self) -> Curve:
        columns = {name: np.asarray(self._filled(name)) for name in self._columns}
        return Curve(columns, self._details, is_guarded="scaler_skipped" not in columns)

    def _filled(self, name: str) -> "array[float]":
        column = self._columns.setdefault(name, array("d"))
        column += array("d", [np.nan]) * (self._rows - len(column))
        return column


def _shared_fields(rows: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Sequence[Any]], list[int]]:
    """The fields that every row has, as columns, and which rows have more.

    Most steps have the same fields, and taking those in one pass is several times as quick.
    """
    lengths = np.fromiter(map(len, rows), np.intp, len(rows))
    fields: dict[str, Sequence[Any]] = {}
    if len(rows) and len(names := list(rows[int(lengths.argmin())])) > 1:
        with contextlib.suppress(KeyError):
            flat = _flatten(map(itemgetter(*names), rows))
            fields = {name: flat[place :: len(names)] for place, name in enumerate(names)}
    return fields, np.flatnonzero(lengths > len(fields)).tolist()


def _flatten(parts: Iterable[Sequence[Any]]) -> list[Any]:
    return functools.reduce(iconcat, parts, [])


def _floats(values: Collection[Any]) -> Floats:
    floats = np.empty(len(values))
    try:
        struct.pack_into(f"{len(values)}d", floats.data, 0, *values)  # quicker than numpy
    except struct.error:  # a null, or a NaN, which is spelt as a string
        return np.fromiter(values, np.float64, len(values))
    return floats


def _encode(values: Sequence[Any], codes: dict[Any, int]) -> Floats:
    if values and values.count(values[0]) == len(values):
        return np.full(len(values), float(codes.get(values[0], -1)))
    return np.array([codes.get(value, -1) for value in values], np.float64)


def _snapshot(row: Mapping[str, Any], figures: Mapping[str, Any]) -> _Snapshot:
    with np.errstate(over="ignore"):
        values = _floats(figures.values()).astype(np.float32)
    return _Snapshot(float(row.get("time") or 0), _shared(tuple(figures)), values)


@functools.lru_cache(maxsize=16)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """The same object for equal names, so that they are in memory once."""
    return names


def _highest_rates(rates: Sequence[Any]) -> Floats:
    with contextlib.suppress(TypeError, ValueError):
        (groups,) = set(map(len, rates))
        flat = _floats(_flatten(rates))
        highest: Floats = np.fmax.reduce(flat.reshape(-1, groups), axis=1)
        return highest
    return np.array(list(map(_highest_rate, rates)), np.float64)


def _highest_rate(rates: Any) -> float:
    """Of the parameter groups. A rate that is held on a device is logged as null."""
    known = [rate for rate in rates if type(rate) in (float, int)] if type(rates) is list else []
    return max(known, default=np.nan)


def _summarize(name: str, value: Any) -> dict[str, Any]:
    if name == "nonfinite":
        return {"tensor": next(iter(value)), "tensors": len(value)} if value else {}
    if name == "rewind":
        steps = {key: int(value[key]) for key in ("from_step", "to_step")}
        return {name: {**steps, "kept": bool(value["kept"])}}
    if name == "param_norms":
        norms = list(map(float, value.values()))
        zero_share = norms.count(0) / max(len(norms), 1)
        return {"zero_share": zero_share, "largest_norm": max(norms, default=0)}
    return {name: [int(rank) for rank in value] if name == "ranks" else str(value)}
