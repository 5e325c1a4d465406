"""The lines of steps.jsonl. docs/formats.md describes them."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from pymonitor.records import StepRecord

FILE_NAME = "steps.jsonl"
EARLIER_RUN = "earlier-{}"  # the subfolder that a run is moved to when a fresh one begins
FORMAT = "pymonitor.steps"
VERSION = 1
NORM_INTERVAL = 100  # kNormInterval in csrc/core/guard.h

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode


def header_line() -> str:
    return _line({"format": FORMAT, "version": VERSION})


def resume_line(step: int) -> str:
    return _line({"event": "resume", "from_step": step})


def mute_line(codes: Sequence[str]) -> str:
    return _line({"event": "mute", "codes": codes})


def leftovers_line(step: int, metrics: Mapping[str, float]) -> str:
    return _line({"event": "metrics", "before_step": step, "metrics": metrics})


def step_lines(records: Sequence[StepRecord]) -> str:
    rows = list(map(step_fields, records))
    try:
        # One call for all is twice as fast. Inside a string this quote would have been escaped.
        return _encode(rows)[1:-1].replace('},{"step"', '}\n{"step"') + "\n"
    except ValueError:
        return "".join(map(_line, rows))


def step_fields(record: StepRecord) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "step": record.step,
        "action": record.action,
        "reason": record.reason,
        "loss": record.loss,
        "grad_norm": record.grad_norm,
        "time": record.time,
    }
    if record.action == "clip":
        fields["clip_coef"] = record.clip_coef
    if record.tokens is not None:
        fields["tokens"] = record.tokens
    if record.metrics:
        fields["metrics"] = record.metrics
    if record.layer is not None:
        fields["layer"] = record.layer
    if record.ranks:
        fields["ranks"] = record.ranks
    if record.nonfinite:
        fields["nonfinite"] = record.nonfinite
    if record.param_norms:
        fields["param_norms"] = record.param_norms
    if record.weight_norms:
        fields["weight_norms"] = record.weight_norms
        fields["update_ratios"] = record.update_ratios
    if record._facts:
        fields |= record._facts.as_fields()
    return fields


def version_in(first_line: bytes) -> int | None:
    """`None` if the line is not this format's header."""
    try:
        header = json.loads(first_line)
    except (ValueError, RecursionError):
        return None
    is_ours = isinstance(header, dict) and header.get("format") == FORMAT
    return header["version"] if is_ours and isinstance(header.get("version"), int) else None


def _line(fields: Mapping[str, Any]) -> str:
    try:
        return _encode(fields) + "\n"
    except ValueError:
        return _encode(spell_nonfinite(fields)) + "\n"


def spell_nonfinite(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, and null means a missing value, so they are strings."""
    if isinstance(value, Mapping):
        return {key: spell_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_nonfinite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
