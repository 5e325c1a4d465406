"""A run as columns, which is all that the checks of the curve see of it."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from pymonitor.diagnosis.names import is_held_out_loss, main_reward
from pymonitor.formats.resumes import Resume, from_fields
from pymonitor.formats.steps import NORM_INTERVAL
from pymonitor.policy import WayIn
from pymonitor.records import ACTIONS, REASONS
from pymonitor.step_facts import WAY_IN_FIELDS, way_in_of

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Rows = NDArray[np.intp]

# The fields of steps.jsonl that are numbers.
_NUMBERS = (
    *("step", "loss", "grad_norm", "time", "tokens", "epoch", "batches", "samples", "length"),
    *("wait", "seconds", "clip_coef", "hooks", "anomaly", "memory", "device_memory"),
    *("drifted", "compared", "drift", "shared_input"),
    *("lost_share", "lost_at_lr", "below_initial_lr"),
    *("guess_loss", "model_loss", "loss_factor", "agreement", "zero_gradients"),
    *("takes_turn", "scale_invariant", "under_deepspeed", *WAY_IN_FIELDS.values()),
)
LayerField = Literal["param_norms", "weight_norms", "update_ratios"]
_DETAILS = frozenset(
    (
        *("nonfinite", "layer", "ranks", "hooked", "rewind", "resume", "metrics"),
        *("drifted_most", "lost_dtype", "lost_most", *get_args(LayerField)),
    )
)
_CODES: dict[str, dict[Any, int]] = {
    "action": {name: code for code, name in enumerate(ACTIONS)},
    "reason": {name: code for code, name in enumerate(REASONS)},
}
# Its multiples fill the unit interval evenly, and fall in step with no period that a run has.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class LayerFigures(NamedTuple):
    """A figure of each parameter over time, with NaN where it is missing or was NaN."""

    steps: list[int]
    names: list[str]  # in the optimizer's order
    values: Floats  # a row for each name, and a column for each step


class Evaluation(NamedTuple):
    """One value of a held-out loss."""

    name: str
    step: int
    loss: float


class _StepFigures(NamedTuple):
    """One step's figure for each parameter. It is compact, since a long run has many."""

    names: tuple[str, ...]
    values: NDArray[np.float32]


@dataclass
class Curve:
    """A missing value is NaN, so `has_loss` and `has_grad_norm` tell it from a NaN that was logged.

    Attributes:
        columns: By their names in steps.jsonl. `lr` is the highest of the groups' rates. A curve
            that may be thinned has `row`, which is each row's place in the whole run. `reward`
            is the main one among the metrics that were logged before that step.
        details: By step, what does not fit in a column.
        is_guarded: Whether pymonitor wrote the log, and had a say in the steps.
    """

    columns: dict[str, Floats] = field(default_factory=dict)
    details: dict[int, dict[str, Any]] = field(default_factory=dict)
    is_guarded: bool = False

    def __len__(self) -> int:
        return len(self.columns.get("step", ()))

    def __getitem__(self, name: str) -> Floats:
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan)

    def has(self, name: str) -> Flags:
        if name in ("loss", "grad_norm", "reward"):
            return np.equal(self[f"has_{name}"], 1)
        return np.isfinite(self[name])

    def is_nonfinite(self, name: str) -> Flags:
        return self.has(name) & ~np.isfinite(self[name])

    def where(self, name: str, value: str) -> Flags:
        """The rows with this action or reason."""
        return np.equal(self[name], _CODES[name][value])

    def is_spike(self) -> Flags:
        """By the guard's rule, whatever it then did."""
        return self.where("reason", "grad_spike") | self.where("reason", "loss_spike")

    def is_routine_skip(self) -> Flags:
        """A loss scaler would have skipped these too, and a halt has its own error."""
        return self.where("reason", "overflow") | self.where("reason", "halted")

    @property
    def is_watched(self) -> bool:
        """Whether `pymonitor run` wrote the log without `--guard`."""
        return "scaler_skipped" in self.columns

    @property
    def is_under_deepspeed(self) -> bool:
        return "under_deepspeed" in self.columns

    @property
    def way_in(self) -> WayIn:
        """Only some steps record it, so that a few rows may give "wrapper" for any."""
        way_in = way_in_of(self.columns)
        return "command" if way_in == "wrapper" and self.is_watched else way_in

    def epoch_starts(self) -> Rows:
        """An epoch that is logged as a fraction ends where that reaches a whole number."""
        return np.flatnonzero(np.abs(np.diff(np.ceil(self["epoch"]))) > 0) + 1

    def spans(self) -> Floats:
        """How many of the run's rows each one stands for: itself, and those thinned out before."""
        return np.fmax(self["span"], 1)

    def rows_from(self, row: int) -> int:
        """Of the whole run, from this one to the end."""
        return int(self.spans()[row + 1 :].sum()) + (row < len(self))

    def step_seconds(self) -> Floats:
        on_host = np.diff(self["time"], prepend=np.nan) / self.spans()
        return np.where(self.has("seconds"), self["seconds"], on_host)

    def step_at(self, row: int | np.integer[Any]) -> int:
        return int(self.columns["step"][row])

    def details_at(self, row: int | np.integer[Any]) -> dict[str, Any]:
        return self.details.get(self.step_at(row), {})

    def has_detail(self, name: str) -> Flags:
        # A short stretch of a long run still has the details of it all.
        known: Any = self["step"].tolist() if len(self) < len(self.details) else self.details
        return np.isin(self["step"], [step for step in known if name in self.details.get(step, ())])

    def is_scheduled(self, step: int) -> bool:
        """Whether its layers were measured by the schedule, and not for a spike alone.

        Under `pymonitor run` the schedule starts again wherever the program was resumed.
        """
        return step % NORM_INTERVAL == 0 or "weight_norms" in self.details.get(step, ())

    def by_layer(self, name: LayerField, at_most: int | None = None) -> LayerFigures:
        """On the steps that recorded it, or on an even choice of `at_most` of them."""
        steps = list(map(self.step_at, np.flatnonzero(self.has_detail(name))))
        if at_most and len(steps) > at_most:
            picks = np.linspace(0, len(steps) - 1, at_most).round().astype(int)
            steps = [steps[pick] for pick in picks]
        figures: list[_StepFigures] = [self.details[step][name] for step in steps]
        lists = {id(each.names): each.names for each in figures}
        names = list(dict.fromkeys(name for listed in lists.values() for name in listed))
        place = {name: row for row, name in enumerate(names)}
        places = {key: np.array([place[name] for name in listed]) for key, listed in lists.items()}
        values = np.full((len(names), len(steps)), np.nan)
        for column, each in enumerate(figures):
            values[places[id(each.names)], column] = each.values
        return LayerFigures(steps, names, values)

    def is_in_sample(self, one_in: int) -> Flags:
        """Evenly spread rows. A sparser sample is a part of every denser one."""
        return np.less(self["row"] * _GOLDEN_RATIO % 1, 1 / one_in)

    def take(self, rows: slice | Flags | Rows) -> "Curve":
        """It shares the details, and after a slice the columns too."""
        return replace(self, columns={name: each[rows] for name, each in self.columns.items()})

    def only(self, rows: slice | Flags | Rows) -> "Curve":
        """Like `take`, but it keeps nothing of the other rows alive."""
        columns = {name: each[rows].copy() for name, each in self.columns.items()}
        steps = np.array(list(self.details), np.float64)
        kept = np.sort(steps[np.isin(steps, columns.get("step", ()))]).astype(int).tolist()
        return Curve(columns, {step: self.details[step] for step in kept}, self.is_guarded)

    def before(self, step: float) -> "Curve":
        return self.only(self["step"] < step)

    def numbered_from(self, row: float) -> "Curve":
        return replace(self, columns={**self.columns, "row": row + np.arange(float(len(self)))})

    def with_spans(self) -> "Curve":
        spans = np.diff(self["row"], prepend=self["row"][:1] - 1)
        return replace(self, columns={**self.columns, "span": spans})

    @classmethod
    def join(cls, parts: Sequence["Curve"]) -> "Curve":
        names = dict.fromkeys(name for part in parts for name in part.columns)
        columns = {name: np.concatenate([part[name] for part in parts]) for name in names}
        details = {step: detail for part in parts for step, detail in part.details.items()}
        return cls(columns, details, all(part.is_guarded for part in parts if len(part)))

    @classmethod
    def of_steps(cls, rows: Sequence[Mapping[str, Any]]) -> "Curve":
        """From objects of steps.jsonl whose steps only go up."""
        present = set().union(*rows)
        columns = {
            name: _floats([row.get(name) for row in rows]) for name in _NUMBERS if name in present
        }
        for name in present.intersection(("loss", "grad_norm")):
            columns[f"has_{name}"] = _floats([row.get(name) is not None for row in rows])
        if "metrics" in present:
            rewards = [_reward_in(row.get("metrics") or {}) for row in rows]
            if any(has_reward := [reward is not None for reward in rewards]):
                columns["reward"], columns["has_reward"] = _floats(rewards), _floats(has_reward)
        if "lr" in present:
            columns["lr"] = _floats([_highest_rate(row.get("lr")) for row in rows])
        for name, codes in _CODES.items():
            columns[name] = _floats([codes.get(row.get(name), -1) for row in rows])
        if "unguarded" in present:
            is_skip = columns["action"] == ACTIONS.index("skip")
            is_watched = ["unguarded" in row for row in rows]
            columns["scaler_skipped"] = np.where(is_watched, is_skip, np.nan)
        detailed = (row for row in rows if not _DETAILS.isdisjoint(row))
        details = {int(row["step"]): known for row in detailed if (known := _details_of(row))}
        return cls(columns, details, is_guarded="unguarded" not in present)


def start_of_final(flags: Flags) -> int:
    """Where the run of true flags at the end begins."""
    return len(flags) - int(np.append(flags[::-1], False).argmin())


def runs_of(flags: Flags) -> Rows:
    """The start and the stop of each run of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _floats(values: Iterable[Any]) -> Floats:
    """It reads a null as NaN, and a NaN or an infinity that is spelt as a string."""
    return np.fromiter(values, np.float64)


def _highest_rate(rates: Any) -> float:
    """Of the parameter groups. A rate that is held on a device is logged as null."""
    known = [r for r in rates if type(r) in (float, int)] if type(rates) in (list, tuple) else []
    return max(known, default=np.nan)


def _details_of(row: Mapping[str, Any]) -> dict[str, Any]:
    details: dict[str, Any] = {}
    for name in _DETAILS.intersection(row):
        if name != "metrics":
            details |= _summarize(name, row[name])
        elif evaluations := evaluations_in(row[name] or {}, int(row["step"])):
            details["evaluations"] = evaluations
    return details


def evaluations_in(metrics: Mapping[str, Any], step: int) -> list[Evaluation]:
    numbers = ((name, value) for name, value in metrics.items() if _is_number(value))
    return [
        Evaluation(name, step, float(value)) for name, value in numbers if is_held_out_loss(name)
    ]


def _reward_in(metrics: Mapping[str, Any]) -> Any:
    name = main_reward(tuple(metrics))
    return metrics[name] if name and _is_number(metrics[name]) else None


def _is_number(value: Any) -> bool:
    return type(value) in (float, int) or value in ("NaN", "Infinity", "-Infinity")


def _summarize(name: str, value: Any) -> dict[str, Any]:
    if name == "nonfinite":
        return {"tensor": next(iter(value)), "tensors": len(value)} if value else {}
    if name == "resume":
        return {name: resume} if (resume := from_fields(Resume, value)) else {}
    if name == "rewind":
        steps = {key: int(value[key]) for key in ("from_step", "to_step")}
        return {name: {**steps, "kept": bool(value["kept"])}}
    if name in get_args(LayerField):
        return _summarize_layers(name, value) if value else {}
    return {name: [int(rank) for rank in value] if name == "ranks" else str(value)}


def _summarize_layers(name: str, figures: Mapping[str, Any]) -> dict[str, Any]:
    values = _floats(figures.values())
    with np.errstate(over="ignore"):
        compact = _StepFigures(_shared(tuple(figures)), values.astype(np.float32))
    if name != "param_norms":
        return {name: compact}
    zero_share = np.count_nonzero(values == 0) / len(values)
    return {name: compact, "zero_share": zero_share, "largest_norm": float(values.max())}


@functools.lru_cache(maxsize=16)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """The same object for equal names, so that they are in memory once."""
    return names
