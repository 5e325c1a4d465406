"""The lines of steps.jsonl. docs/reference.md describes them."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pymonitor.formats import resumes
from pymonitor.formats.resumes import AtSave
from pymonitor.records import StepRecord, spell_nonfinite

FILE_NAME = "steps.jsonl"
FORMAT = "pymonitor.steps"
VERSION = 1
SIGNATURE = f'"{FORMAT}"'.encode()
RESUME_START = '{"event":"resume"'
NORM_INTERVAL = 100  # kNormInterval in csrc/core/guard.h

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode


def header_line(identity: str = "", time: float = 0) -> str:
    """With no identity, it is of a file that no run has begun in."""
    run = {"run": identity, "time": time} if identity else {}
    return _line({"format": FORMAT, "version": VERSION, **run})


def may_be_torn_header(start: bytes) -> bool:
    usual = header_line().removesuffix("}\n").encode()
    return usual.startswith(start[: len(usual)])


def resume_line(step: int) -> str:
    return _line({"event": "resume", "from_step": step})


def mute_line(codes: Sequence[str]) -> str:
    return _line({"event": "mute", "codes": codes})


def leftovers_line(step: int, metrics: Mapping[str, float]) -> str:
    return _line({"event": "metrics", "before_step": step, "metrics": metrics})


def saved_line(fingerprint: str, step: int, at_save: AtSave | None = None) -> str:
    program = {"program": resumes.as_fields(at_save)} if at_save else {}
    return _line({"event": "saved", "fingerprint": fingerprint, "before_step": step, **program})


def saved_start(fingerprint: str) -> str:
    return saved_line(fingerprint, 0).partition('"before_step"')[0]


def saves_in(text: bytes) -> Iterator[AtSave]:
    """From the last. That of an optimizer which had been freed has only its step."""
    for line in reversed(re.findall(rb'\{"event":"saved".*', text)):
        with contextlib.suppress(ValueError, KeyError, RecursionError):
            fields = json.loads(line)
            if is_step(step := fields["before_step"]) and step >= 0:
                at_save = resumes.from_fields(AtSave, fields.get("program")) or AtSave()
                yield at_save._replace(step=step)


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
    if record.grad_norms:
        fields["param_norms"] = record.grad_norms
    if record.weight_norms:
        fields["weight_norms"] = record.weight_norms
        fields["update_ratios"] = record.update_ratios
    if record._facts:
        fields |= record._facts.as_fields()
    return fields


def is_step(value: object) -> bool:
    """For a value from a file. A curve holds its steps as floats, which must be exact."""
    return type(value) is int and abs(value) < 2**53


def header_in(first_line: bytes) -> dict[str, Any]:
    """It is empty if the line is not this format's header."""
    try:
        header = json.loads(first_line)
    except (ValueError, RecursionError):
        return {}
    is_ours = isinstance(header, dict) and header.get("format") == FORMAT
    return header if is_ours and isinstance(header.get("version"), int) else {}


def _line(fields: Mapping[str, Any]) -> str:
    try:
        return _encode(fields) + "\n"
    except ValueError:
        return _encode(spell_nonfinite(fields)) + "\n"
