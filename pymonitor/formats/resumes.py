"""What a program had at a save, and how a resume compares. docs/reference.md describes both."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

LOSABLE = ("weights", "optimizer", "schedule", "scaler", "data_order")

_Part = TypeVar("_Part", "AtSave", "Resume")


class AtSave(NamedTuple):
    """Numbers and hashes alone. Whatever is not known is left empty."""

    step: int = 0  # the next one
    loss: float | None = None
    highest_loss: float | None = None
    layout: str = ""  # the kind of optimizer, and the shapes of what it trains
    weights: tuple[str, ...] = ()  # see `capture.tensor_hashes`
    optimizer: tuple[str, ...] = ()
    lr: float | None = None  # of the last step
    next_lr: float | None = None
    first_lrs: tuple[float, ...] = ()  # of the run's first two steps
    loss_scale: float | None = None
    first_batches: tuple[str, ...] = ()  # of the run, and of this pass over the loader
    steps_in_epoch: int = 0  # if that pass has not ended
    is_mid_epoch: bool = False  # for certain
    epoch_batches: int = 0
    first_random: str = ""  # the generators' state on the first step, if each step draws on them
    is_weights_alone: bool = False  # the program did not save its optimizer


class Resume(NamedTuple):
    """The `resume` field of a step. A later step's adds what took until then to show."""

    step: int = 0
    lost: tuple[str, ...] = ()
    compared: tuple[str, ...] = ()
    saved_loss: float | None = None
    saved_lr: float | None = None
    saved_scale: float | None = None
    scale: float | None = None
    optimizer_steps: int = 0
    has_loaded_weights: bool = False
    replayed_steps: int = 0
    is_mid_epoch: bool = False
    repeats_random: bool = False
    is_scheduler_new: bool = False
    is_weights_alone: bool = False


def as_fields(part: AtSave | Resume) -> dict[str, Any]:
    """It leaves out what is empty, and any number that JSON lacks."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in part._asdict().items()
        if value != part._field_defaults[name] and not _is_nonfinite(value)
    }


def from_fields(kind: type[_Part], fields: object) -> _Part | None:
    """`None` if they are damaged. Fields of a later release are left out."""
    if not isinstance(fields, Mapping):
        return None
    known = {name: fields[name] for name in kind._fields if name in fields}
    for name, value in known.items():
        if (default := kind._field_defaults[name]) == ():
            item = float if name == "first_lrs" else str
            if type(value) is not list or any(type(each) is not item for each in value):
                return None
            known[name] = tuple(value)
        elif type(value) is not (float if default is None else type(default)):
            return None
    return None if any(map(_is_out_of_range, known.values())) else kind(**known)


def _is_nonfinite(value: object) -> bool:
    values = value if isinstance(value, tuple) else (value,)
    return any(isinstance(each, float) and not math.isfinite(each) for each in values)


def _is_out_of_range(value: object) -> bool:
    return _is_nonfinite(value) or (type(value) is int and not 0 <= value < 2**53)
