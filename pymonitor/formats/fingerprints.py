"""The lines of fingerprints.jsonl, by which two runs are compared. See docs/reference.md."""

import binascii
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

from pymonitor.backends.fingerprint import TENSOR, UNKNOWN, StepFingerprint
from pymonitor.formats import own_files
from pymonitor.records import StepRecord, spell_nonfinite

NAME = "fingerprints.jsonl"
FORMAT = "pymonitor.fingerprints"
VERSION = 1
SIGNATURE = f'"{FORMAT}"'.encode()
WEIGHTS = "weights"  # beside the names of an optimizer's state
DIGEST_RANGE = 2**32
# With a group for each layer, the rates would outweigh all the rest of a thinned step.
_MAX_RATES_WHEN_THINNED = 8

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode


class SavedState(NamedTuple):
    before_step: int
    columns: tuple[str, ...]
    tensors: bytes


def saved_in(folder: Path) -> list[Path]:
    return own_files.saved_as(folder / NAME, SIGNATURE)


def header_line() -> str:
    return _line({"format": FORMAT, "version": VERSION})


def model_line(model: dict[str, Any]) -> str:
    return _line({"event": "model", **model})


def settings_line(groups: dict[str, Any]) -> str:
    return _line({"event": "settings", "groups": groups})


def saved_line(saved: SavedState) -> str:
    state = _by_column(saved.columns, saved.tensors)
    return _line({"event": "saved", "before_step": saved.before_step, "state": state})


def step_line(record: StepRecord, taken: StepFingerprint) -> str:
    """Spelled out, since the GIL that an encoder would hold is taken from the training thread."""
    line = f'{{"step":{record.step},"loss":{_number(record.loss)}'
    if record.action == "skip":
        line += ',"skipped":true'
    if taken.is_loaded:
        line += ',"loaded":true'
    rates = record._facts and record._facts.lr
    if rates and (taken.is_detailed or len(rates) <= _MAX_RATES_WHEN_THINNED):
        line += f',"lr":[{",".join(map(_number, rates))}]'
    contents, indices, size = taken.batch
    if contents != UNKNOWN or indices != UNKNOWN:
        line += (
            f',"batch":[{_digest(contents)},{_digest(indices)},{size:.0f},{taken.micro_batches}]'
        )
    if taken.random:
        line += f',"random":{_template(tuple(taken.random)) % tuple(taken.random.values())}'
    line += f',"{"gradients" if taken.is_detailed else "total"}":"{_text(taken.gradients)}"'
    end = 0
    if taken.sample:
        end = len(taken.sample[1]) * TENSOR.itemsize
        line += f',"sample":[{_start_of_sample(taken.sample)},"{_text(taken.state[:end])}"]'
    if taken.columns:
        line += f',"state":{_encode(_by_column(taken.columns, taken.state[end:]))}'
    return line + "}\n"


def _line(fields: dict[str, Any]) -> str:
    return _encode(spell_nonfinite(fields)) + "\n"


def _number(value: float | None) -> str:
    return (
        f"{value}" if value is not None and value - value == 0 else _encode(spell_nonfinite(value))
    )


def _digest(value: float) -> int | str:
    return "null" if value == UNKNOWN else int(value) % DIGEST_RANGE


@functools.cache
def _template(generators: tuple[str, ...]) -> str:
    return "{" + ",".join(f'"{name}":%d' for name in generators) + "}"


@functools.lru_cache(maxsize=64)
def _start_of_sample(sample: tuple[int, tuple[Any, ...]]) -> str:
    return f"{sample[0]},{_encode(list(map(str, sample[1])))}"


def _by_column(columns: tuple[str, ...], tensors: bytes) -> dict[str, str]:
    size = len(tensors) // len(columns)
    return {name: _text(tensors[i * size : (i + 1) * size]) for i, name in enumerate(columns)}


def _text(tensors: bytes) -> str:
    return binascii.b2a_base64(tensors, newline=False).decode()
