"""The guard's state as one string in `param_groups[0]`. docs/reference.md describes it.

That is the only place and type that survives `weights_only=True`, a bare optimizer and every mode
of torch.distributed.checkpoint.
"""

import json
import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pymonitor import _native
from pymonitor.records import IDENTITY_LENGTH, REASONS, spell_nonfinite

KEY = "pymonitor"
FORMAT = "pymonitor.state"

_MAX_CHARACTERS = 100_000
_LAYOUT = struct.Struct("=" + "".join("qd"[is_float] for _, _, is_float in _native.SAVED_FIELDS))
_NAMES = [name for name, _, _ in _native.SAVED_FIELDS]
_REWIND_LAYOUT = struct.Struct(
    "=" + "".join("qd"[is_float] for _, is_float in _native.REWIND_FIELDS)
)
_REWIND_FIELDS = {f"rewind.{name}": is_float for name, is_float in _native.REWIND_FIELDS}
# Far enough below 2**63 that no sum of counts can overflow.
_ANY_COUNT = range(2**60)
_RANGES = {
    "halted": range(2),
    "streak.reason": range(len(REASONS)),
    "streak.layer": range(-1, 2**32),
    **dict.fromkeys(("baseline.is_trivial", "baseline.has_halved"), range(2)),
    "baseline.outliers.was_odd": range(2),
    "baseline.is_uncapped": range(2),
    "rewind.course.recent.count": range(9),
}


class _Part(NamedTuple):
    """Fields that change together, under a version of their own.

    Attributes:
        migrations: From each version to the next. Each returns the fields to add or replace.
        is_required: False for a part that the first release saved with no version.
    """

    version_key: str
    migrations: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...] = ()
    is_required: bool = True

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def bring_up_to_date(self, fields: dict[str, Any]) -> None:
        if not self.is_required:
            fields.setdefault(self.version_key, 1)
        _require((saved := _count(fields, self.version_key)) > 0, self.version_key)
        if saved > self.version:
            raise ValueError(
                f"it is from a newer release ({self.version_key} {saved}, and this one reads up "
                f"to {self.version}), so upgrade pymonitor"
            )
        for migrate in self.migrations[saved - 1 :]:
            fields |= migrate(fields)


class Saved(NamedTuple):
    state: Tensor
    dropped: int
    epochs: int
    rewind_history: bytes | None = None  # a RewindState, if on_divergence has needed one
    group_shares: Sequence[float] = ()  # of the highest learning rate, if a rewind spares some
    identity: str | None = None  # see RunFolder
    program: Mapping[str, Any] | None = None  # the fields of an `AtSave`


def encode(saved: Saved) -> str:
    values = _LAYOUT.unpack_from(saved.state.numpy().tobytes())
    fields = {
        "format": FORMAT,
        **{part.version_key: part.version for part in _PARTS},
        "dropped": saved.dropped,
        "epochs": saved.epochs,
        **dict(zip(_NAMES, values, strict=True)),
    }
    if saved.rewind_history:
        fields |= zip(_REWIND_FIELDS, _REWIND_LAYOUT.unpack(saved.rewind_history), strict=True)
    if saved.group_shares:
        fields["group_shares"] = list(saved.group_shares)
    if saved.identity is not None:
        fields["run"] = saved.identity
    if saved.program:
        fields["program"] = saved.program
    return json.dumps(spell_nonfinite(fields), separators=(",", ":"))


def decode(text: object) -> Saved:
    try:
        fields = _parse(text)
        for part in _PARTS:
            part.bring_up_to_date(fields)
        values = {
            name: _number(fields, name) if is_float else _count(fields, name)
            for name, _, is_float in _native.SAVED_FIELDS
        }
        dropped, epochs = _count(fields, "dropped"), _count(fields, "epochs")
        history, shares = _rewind_history(fields), _group_shares(fields)
        identity, program = _identity(fields), fields.get("program")
        _require(program is None or _is_flat(program), "program")
        if values["halted"] or values["streak.length"]:
            _require(0 < values["streak.reason"] <= REASONS.index("loss_spike"), "streak.reason")
        _require(not values["losses.squared_deviations"] < 0, "losses.squared_deviations")
    except ValueError as error:
        raise ValueError(
            f"pymonitor cannot load its state from this checkpoint: {error}. Nothing was changed. "
            f'To load the optimizer alone, first delete param_groups[0]["{KEY}"]'
        ) from None
    words = _LAYOUT.pack(*values.values()).ljust(8 * _native.GUARD_STATE_WORDS, b"\0")
    state = torch.frombuffer(bytearray(words), dtype=torch.int64)
    return Saved(state, dropped, epochs, history, shares, identity, program)


def attach(state_dict: Mapping[str, Any], text: str) -> dict[str, Any]:
    if not state_dict.get("param_groups"):
        return dict(state_dict)
    first, *others = state_dict["param_groups"]
    return {**state_dict, "param_groups": [{**first, KEY: text}, *others]}


def text_in(state_dict: object) -> object:
    """The empty string for a bare optimizer's. What else is wrong is for torch to say."""
    groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
    if isinstance(groups, list | tuple) and groups and isinstance(groups[0], Mapping):
        return groups[0].get(KEY, "")
    return ""


def _parse(text: object) -> dict[str, Any]:
    if not isinstance(text, str) or len(text) > _MAX_CHARACTERS:
        raise ValueError("it is corrupt (not a short string)")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is corrupt ({error})") from None
    _require(isinstance(fields, dict) and fields.get("format") == FORMAT, "format")
    return fields  # type: ignore[no-any-return]


def _rewind_history(fields: dict[str, Any]) -> bytes | None:
    if fields.keys().isdisjoint(_REWIND_FIELDS):
        return None
    pairs = _REWIND_FIELDS.items()
    return _REWIND_LAYOUT.pack(
        *((_number if is_float else _count)(fields, n) for n, is_float in pairs)
    )


def _group_shares(fields: dict[str, Any]) -> list[float]:
    shares: list[float] = fields.get("group_shares", [])
    _require(isinstance(shares, list), "group_shares")
    _require(all(isinstance(share, float) and 0 <= share <= 1 for share in shares), "group_shares")
    return shares


def _identity(fields: dict[str, Any]) -> str | None:
    identity: str | None = fields.get("run")
    pattern = f"([0-9a-f]{{{IDENTITY_LENGTH}}})?"
    _require(
        identity is None or (type(identity) is str and bool(re.fullmatch(pattern, identity))), "run"
    )
    return identity


def _is_flat(fields: object) -> bool:
    """Its plug-in checks the rest."""
    if not isinstance(fields, dict):
        return False
    items = (item for v in fields.values() for item in (v if isinstance(v, list) else [v]))
    return all(isinstance(item, str | int | float) for item in items)


def _added_in_rule_2(fields: dict[str, Any]) -> dict[str, Any]:
    """Rule 1 kept levels but no records. These are generous, so that they limit no sound step."""
    mean, deviation = (_number(fields, f"baseline.log_norm.{n}") for n in ("mean", "deviation"))
    losses = (_number(fields, f"baseline.{name}") for name in ("highest_loss", "loss.mean"))
    has_norms = _count(fields, "baseline.log_norm.count") > 0
    return {
        "baseline.absurd_steps": 0,
        "baseline.norm_record": math.exp(min(mean + 4 * deviation, 700)) if has_norms else 0.0,
        "baseline.widening": 1.0,
        "baseline.loss_record": max(map(abs, losses)),
        "baseline.has_negative_loss": int(_number(fields, "losses.min") < 0),
        # A run that was still under rule 1's early cap may owe its life to it.
        "baseline.capped_steps": int(
            _number(fields, "baseline.peak_rate") > 0 and not _count(fields, "baseline.is_uncapped")
        ),
    }


def _added_in_rule_3(fields: dict[str, Any]) -> dict[str, Any]:
    """What the run has learned is judged from its levels."""
    lowest = _number(fields, "losses.min") if _count(fields, "losses.count") else 0.0
    mean, highest = (_number(fields, f"baseline.{name}") for name in ("loss.mean", "highest_loss"))
    counts = ("low_losses", "gradients", "outliers.was_odd", "outliers.credit")
    figures = ("outliers.lone.norm", "outliers.lone.loss", "outliers.vast_loss")
    return {
        **{f"baseline.{name}": 0 for name in (*counts, "outliers.similar_losses")},
        **{f"baseline.{name}": 0.0 for name in figures},
        "baseline.outliers.burst": _count(fields, "baseline.absurd_steps") // 4,  # each added 4
        "baseline.lowest_loss": lowest,  # its sign takes the place of has_negative_loss
        "baseline.is_trivial": int(highest < 0.1),
        "baseline.has_halved": int(mean < highest / 2),
    }


_PARTS = (
    _Part("version"),  # the counts of steps, and the current run of skips
    _Part("rule_version", (_added_in_rule_2, _added_in_rule_3)),  # baseline.*
    _Part("losses_version", is_required=False),  # losses.*
    _Part("telemetry_version", is_required=False),  # dropped
    _Part("tracking_version", is_required=False),  # epochs
    _Part("rewind_version", is_required=False),  # rewind.*
    _Part("groups_version", is_required=False),  # group_shares
    _Part("run_version", is_required=False),  # run
    _Part("program_version", is_required=False),  # program
)


def _count(fields: dict[str, Any], name: str) -> int:
    value = fields.get(name)
    _require(type(value) is int and value in _RANGES.get(name, _ANY_COUNT), name)
    return value  # type: ignore[return-value]


def _number(fields: dict[str, Any], name: str) -> float:
    value = fields.get(name)
    # Finite losses near the largest double can overflow their own variance.
    if value in ("NaN", "Infinity", "-Infinity") and name.startswith("losses."):
        return float(value)
    _require(isinstance(value, float) and math.isfinite(value), name)
    return value  # type: ignore[return-value]


def _require(holds: bool, name: str) -> None:
    if not holds:
        raise ValueError(f"it is corrupt ({name} is missing or out of range)")
