"""facts.jsonl, which holds what a step's batches and trace showed. See docs/reference.md."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pymonitor.formats import own_files
from pymonitor.formats.steps import is_step
from pymonitor.records import Finding

NAME = "facts.jsonl"
FORMAT = "pymonitor.facts"
VERSION = 1
SIGNATURE = f'"{FORMAT}"'.encode()
# The evidence of a trace that is kept with its message.
TRACED = ("op", "file", "line", "module", "phase")
# These choose the advice of a run's finding: the dtype that overflowed, and whose code it was in.
FOR_A_RUN = ("dtype", "in_library")

_TYPES = {
    **dict.fromkeys(("input", "edited_input", "empty_input", "zero_input", "dtype"), str),
    **dict.fromkeys(("inputs_are_clean", "batch_is_gone", "can_refetch", "is_wholly_zero"), bool),
    "zero_indices": list,
    "warm_up_peak": float,
    **dict.fromkeys(("trace", "growth"), dict),
}
_GROWTH = {
    **dict.fromkeys(("from_step", "bytes", "tensor_bytes"), (int,)),
    **{"jumps": (list,), "graphs_grew": (bool,), "package": (str, type(None))},
}
# Facts wait for their step, which never comes if its record was dropped.
_MAX_WAITING = 10_000

Facts = dict[str, Any]


class FactsLine(NamedTuple):
    step: int
    time: float  # tells the step from an abandoned attempt at it
    facts: Facts
    is_late: bool = False  # it adds to an earlier line, and is out of the steps' order


def of_trace(trace: Finding) -> Facts:
    return {"trace": {"message": trace.message, **traced(trace.evidence)}}


def traced(evidence: Mapping[str, Any]) -> Facts:
    """The part of a trace's evidence that a run's finding takes over."""
    keys = (*TRACED, *(key for key in FOR_A_RUN if key in evidence))
    return {key: evidence.get(key) for key in keys}


def append(folder: Path, lines: Sequence[FactsLine]) -> None:
    objects = [
        {"step": step, "time": time, **({"late": True} if is_late else {}), **facts}
        for step, time, facts, is_late in lines
    ]
    header = {"format": FORMAT, "version": VERSION}
    own_files.append_objects(folder / NAME, SIGNATURE, header, objects)


def saved_in(folder: Path) -> list[Path]:
    return own_files.saved_as(folder / NAME, SIGNATURE)


def damage_in(folder: Path) -> str | None:
    """Why the file cannot be used, in words."""
    for path in saved_in(folder)[:1]:
        try:
            with path.open("rb") as file:
                if json.loads(file.readline())["version"] > VERSION:
                    return f"{NAME} is from a newer release of pymonitor"
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            return f"{NAME} could not be read"
    return None


class FactsReader:
    """Gives each step its facts, as the steps are read in their order."""

    def __init__(self, folder: Path, observed: Sequence[Finding]) -> None:
        paths = [] if damage_in(folder) else saved_in(folder)[:1]
        self._late: dict[tuple[int, float], Facts] = {}
        for step, time, facts, _ in _read(paths, are_late=True):
            self._late.setdefault((step, time), {}).update(facts)
        self._lines = _read(paths, are_late=False)
        self._next = next(self._lines, None)
        self._waiting: dict[tuple[int, float], Facts] = {}
        self._of_old_release = _implied_by(observed)

    def take(self, steps: Sequence[int], times: Sequence[float]) -> Iterator[tuple[int, Facts]]:
        latest = max(times)
        while self._next and self._next.time <= latest:
            self._waiting[self._next.step, self._next.time] = self._next.facts
            self._next = next(self._lines, None)
            if len(self._waiting) > len(steps) + _MAX_WAITING:
                del self._waiting[next(iter(self._waiting))]
        if not (self._waiting or self._late or self._of_old_release):
            return
        for key in zip(steps, times, strict=True):
            facts = self._waiting.pop(key, None) or self._of_old_release.pop(key[0], {})
            if facts := facts | self._late.get(key, {}):
                yield key[0], facts


def _read(paths: list[Path], are_late: bool) -> Iterator[FactsLine]:
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb") as file:
            # Inside a string these quotes would have been escaped.
            yield from filter(None, (_parse(t) for t in file if (b'"late":' in t) == are_late))


def _parse(text: bytes) -> FactsLine | None:
    try:
        line = json.loads(text)
        step, time = line["step"], float(line["time"])
        facts = {key: line[key] for key, kind in _TYPES.items() if type(line.get(key)) is kind}
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    if "trace" in facts and type(facts["trace"].get("message")) is not str:
        del facts["trace"]
    if any(
        type(facts["growth"].get(key)) not in _GROWTH[key] for key in _GROWTH if "growth" in facts
    ):
        del facts["growth"]
    return FactsLine(step, time, facts) if is_step(step) else None


def _implied_by(observed: Sequence[Finding]) -> dict[int, Facts]:
    """A release with no such file kept some facts as the evidence of a finding."""
    facts: dict[int, Facts] = {}
    for finding in (finding for finding in observed if finding.code == "nonfinite"):
        evidence, steps = finding.evidence, finding.evidence.get("steps")
        if evidence.get("inputs_are_clean"):
            facts[finding.step] = {"inputs_are_clean": True}
        lists_all = type(steps) is list and len(steps) == evidence.get("count")
        if lists_all and type(name := evidence.get("input")) is str:
            facts |= {step: {"input": name} for step in filter(is_step, evidence["steps"])}
    return facts
