"""Reads a run's fingerprints. A step's line is parsed only when it is asked for."""

import binascii
import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pymonitor.backends.fingerprint import TENSOR, total_of
from pymonitor.formats import endings, fingerprints, run_folders, steps

Tensors = NDArray[np.float64]  # a row for each, with its norm and its direction
State = dict[str, Tensors]

_STEP = re.compile(rb'\{"step":(\d{1,15}),')
_MODEL = b'{"event":"model"'
_MALFORMED = (
    ValueError,
    TypeError,
    KeyError,
    IndexError,
    AttributeError,
    OverflowError,
    RecursionError,
)


class CannotCompare(ValueError):
    pass


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    group: int
    layout: str


@dataclass(frozen=True, eq=False)
class Model:
    optimizer: str
    ranks: int
    is_guarded: bool
    parameters: list[Parameter]
    line: bytes


class Batch(NamedTuple):
    contents: int | None
    indices: int | None
    bytes: int | None
    micro_batches: int


class Step(NamedTuple):
    """docs/reference.md describes the fields."""

    number: int
    model: Model
    settings: dict[str, list[Any]]  # with the rates, if they are known
    loss: float | None
    is_skipped: bool
    is_loaded: bool
    batch: Batch | None
    random: dict[str, int]
    gradients: Tensors | None
    total: Tensors
    sampled: int | None
    sample: State
    state: State


class _Place(NamedTuple):
    offset: int
    model: Model
    settings: int  # the offset of their line


class Run:
    """Attributes:
    places: Of each step that a resume has not abandoned, in order.
    precisions: Those that its forward passes were seen to use.
    """

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name, self._file = name, file
        self.places: dict[int, _Place] = {}
        self.precisions: set[str] = set()
        self._saves: dict[int, _Place] = {}
        self._settings_line = functools.lru_cache(4)(self._line_at)
        self._read_header()
        self._index()

    @property
    def first(self) -> int:
        return next(iter(self.places))

    @property
    def last(self) -> int:
        return next(reversed(self.places))

    def text_of(self, number: int) -> tuple[bytes, ...]:
        """All that is known of a step but its number, unparsed."""
        place = self.places[number]
        own = self._line_at(place.offset).partition(b",")[2]
        return own, place.model.line, self._settings_line(place.settings)

    def step(self, number: int) -> Step:
        place = self.places[number]
        try:
            settings = json.loads(self._settings_line(place.settings))["groups"]
            return _parse_step(json.loads(self._line_at(place.offset)), place.model, settings)
        except _MALFORMED:
            raise self.damage(f"the line of step {number} cannot be read") from None

    def saved_before(self, number: int) -> tuple[Model, State] | None:
        if (place := self._saves.get(number)) is None:
            return None
        try:
            columns = json.loads(self._line_at(place.offset))["state"]
            return place.model, _parse_state(columns, place.model)
        except _MALFORMED:
            raise self.damage(f"its save before step {number} cannot be read") from None

    def damage(self, what: str) -> CannotCompare:
        return CannotCompare(f"the {fingerprints.NAME} of {self.name} is damaged: {what}")

    def _line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _read_header(self) -> None:
        try:
            is_newer = json.loads(self._file.readline())["version"] > fingerprints.VERSION
        except _MALFORMED:
            raise self.damage("its first line cannot be read") from None
        if is_newer:
            raise CannotCompare(f"{self.name} was recorded by a newer release of pymonitor")

    def _index(self) -> None:
        """A kill or a full disk tears a line, and whoever writes next begins with the model."""
        model: Model | None = None
        settings, offset, line, count = 0, self._file.tell(), self._file.readline(), 1
        while line:
            following, count = self._file.readline(), count + 1
            may_be_torn = not following or following.startswith(_MODEL)
            try:
                if (step := _STEP.match(line)) and model and settings:
                    if may_be_torn or not line.endswith(b"}\n"):
                        json.loads(line)
                    self._add(int(step[1]), _Place(offset, model, settings))
                elif (event := (fields := json.loads(line))["event"]) == "model":
                    model = _parse_model(fields, line)
                    self.precisions |= {str(fields["precision"])} if fields["precision"] else set()
                elif event == "settings":
                    settings = offset
                elif event == "saved" and model:
                    self._saves[int(fields["before_step"])] = _Place(offset, model, settings)
            except _MALFORMED:
                if not may_be_torn:
                    raise self.damage(f"line {count} cannot be read") from None
            offset, line = offset + len(line), following

    def _add(self, number: int, place: _Place) -> None:
        while self.places and self.last >= number:
            self._saves.pop(self.places.popitem()[0] + 1, None)
        self.places[number] = place


def find_folder(path: Path, name: str) -> Path:
    """That of the newest run, as in a report."""
    path = path.expanduser()
    if path.name in (steps.FILE_NAME, fingerprints.NAME) and path.is_file():
        path = path.parent
    if not path.exists():
        raise CannotCompare(f"{name} does not exist")
    if not path.is_dir():
        raise CannotCompare(f"{name} is a file, and only the folders of two runs can be compared")
    folder, *others = run_folders.newest_runs(path)
    if others:
        raise CannotCompare(f"{name} holds several runs: name one of them, such as {folder.name}")
    if folder not in run_folders.runs_in(folder):
        if (folder / steps.FILE_NAME).exists():
            raise CannotCompare(f"the {steps.FILE_NAME} of {name} is damaged, or not pymonitor's")
        inner = sorted(each.parent.name for each in folder.glob(f"*/{steps.FILE_NAME}"))
        advice = f": name a run inside it, such as {inner[-1]}" if inner else ""
        raise CannotCompare(f"{name} is not the folder of a run that pymonitor recorded{advice}")
    return folder


def find_file(folder: Path, name: str) -> Path:
    if found := fingerprints.saved_in(folder):
        return found[0]
    if (folder / fingerprints.NAME).exists():
        raise CannotCompare(f"the {fingerprints.NAME} of {name} is damaged, or not pymonitor's")
    if _last_step_in(folder) is None:
        raise CannotCompare(f"{name} has recorded no step")
    raise CannotCompare(
        f"cannot tell where the runs part, since {name} has no {fingerprints.NAME}. An earlier "
        "release of pymonitor wrote none, so record that run again"
    )


def check_is_whole(run: Run, folder: Path) -> None:
    """The files of a run that was killed, or is going on, may end a few steps apart."""
    if not run.places:
        raise run.damage("it holds no step")
    attempts, last = endings.load(folder).attempts, _last_step_in(folder)
    has_finished = attempts and any(end.how == "finished" for end in attempts[-1].ends)
    if has_finished and last is not None and last > run.last:
        raise run.damage(f"it ends at step {run.last}, and the run went on to step {last}")


def _last_step_in(folder: Path) -> int | None:
    match = _STEP.match(run_folders.from_last(folder, '\n{"step":')[1:])
    return int(match[1]) if match else None


def _parse_model(fields: dict[str, Any], line: bytes) -> Model:
    parameters = [
        Parameter(str(name), tuple(map(int, shape)), str(dtype), int(group), str(layout))
        for name, shape, dtype, group, layout, *_ in fields["parameters"]
    ]
    return Model(
        str(fields["optimizer"]),
        max(1, int(fields["ranks"])),
        bool(fields["guarded"]),
        parameters,
        line,
    )


def _parse_step(fields: dict[str, Any], model: Model, settings: dict[str, Any]) -> Step:
    count = len(model.parameters)
    gradients = _parse_tensors(fields["gradients"], count) if "gradients" in fields else None
    total = _parse_tensors(fields["total"], 1) if gradients is None else total_of(gradients)
    sampled, sample = None, {}
    if "sample" in fields:
        sampled, names, text = fields["sample"]
        sampled = range(count)[sampled]
        sample = dict(zip(map(str, names), _parse_tensors(text, len(names))[:, None], strict=True))
    if rates := fields.get("lr"):
        settings = settings | {"lr": rates}
    groups = 1 + max((parameter.group for parameter in model.parameters), default=0)
    batch = [None if part is None else int(part) for part in fields.get("batch", ())]
    return Step(
        number=fields["step"],
        model=model,
        settings={
            name: each * groups if len(each) == 1 else [each[n] for n in range(groups)]
            for name, each in settings.items()
        },
        loss=None if fields["loss"] is None else float(fields["loss"]),
        is_skipped="skipped" in fields,
        is_loaded="loaded" in fields,
        batch=Batch(batch[0], batch[1], batch[2], batch[3] or 0) if batch else None,
        random=dict(fields.get("random", {})),
        gradients=gradients,
        total=total.astype(np.float64),
        sampled=sampled,
        sample=sample,
        state=_parse_state(fields.get("state", {}), model),
    )


def _parse_state(columns: dict[str, str], model: Model) -> State:
    return {name: _parse_tensors(text, len(model.parameters)) for name, text in columns.items()}


def _parse_tensors(text: str, count: int) -> Tensors:
    return np.frombuffer(binascii.a2b_base64(text), TENSOR).reshape(count, 2).astype(np.float64)
