"""Says where two runs part. See Note [Rounding grows]. It imports no torch."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from pymonitor.diff import alignment, gaps, reading, wording
from pymonitor.diff.reading import CannotCompare, Run
from pymonitor.diff.search import Kind, Parting, Search

__all__ = ["CannotCompare", "Difference", "compare"]


@dataclass(frozen=True)
class Difference:
    """Attributes:
    step: Where the runs part, or else where their rounding does. If they count their steps
        differently, it is in the higher numbers, which are the uninterrupted run's.
    parameters: Those that differ most at that step, from the worst.
    notes: What else bears on the result, such as how the runs were lined up.
    """

    result: Literal["same", "rounding", "different"]
    sentence: str
    advice: str = ""
    step: int | None = None
    first: Kind | None = None
    parameters: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def compare(a: Path, b: Path, names: tuple[str, str] | None = None) -> Difference:
    """`names` stand for the two paths in what it says.

    Raises:
        CannotCompare: A folder is missing or damaged or has no fingerprints, or the runs have no
            parameter or no step in common.
    """
    with contextlib.ExitStack() as files, np.errstate(all="ignore"):
        runs = []
        for path, name in zip((a, b), names or (str(a), str(b)), strict=True):
            try:
                folder = reading.find_folder(path, name)
                runs.append(
                    Run(name, files.enter_context(reading.find_file(folder, name).open("rb")))
                )
            except OSError as error:
                raise CannotCompare(f"{name} cannot be read: {error.strerror}") from error
            reading.check_is_whole(runs[-1], folder)
        return _compare_runs(*runs)


def _compare_runs(a: Run, b: Run) -> Difference:
    _check_models(a, b)
    offset = alignment.find_offset(a, b)
    if not (numbers := [number for number in a.places if number + offset in b.places]):
        raise CannotCompare(
            f"the runs have no step in common: {a.name} has steps {a.first} to {a.last}, and "
            f"{b.name} has {b.first} to {b.last}. Compare a resumed run with one that was not "
            "interrupted"
        )
    shift = max(offset, 0)
    span = wording.Span((a.name, b.name), numbers[0] + shift, numbers[-1] + shift, shift)
    outcome = Search(a, b, offset, numbers).run()
    notes = _describe_alignment(a, b, offset, numbers, is_to_the_end=not outcome.real)
    notes += wording.describe_idle(outcome, span)
    if parting := outcome.real:
        if outcome.rounding:
            notes.append(
                f"From step {outcome.rounding.a.number + shift} until then they differed by "
                "rounding."
            )
        resumed = _find_resumed(a, b, offset, parting)
        sentence = wording.describe_real(parting, outcome, span, resumed)
        advice = wording.advise_on_real(parting, outcome, span, resumed)
    elif parting := outcome.rounding:
        sentence, advice = (
            wording.describe_rounding(parting, span),
            wording.advise_on_rounding(outcome),
        )
    else:
        return Difference("same", wording.describe_same(span), notes=notes)
    cause, step = parting.causes[0], parting.a.number + shift
    return Difference(
        "different" if outcome.real else "rounding",
        sentence,
        advice,
        step,
        cause.kind,
        cause.parameters,
        notes,
    )


def _check_models(a: Run, b: Run) -> None:
    models = [run.places[run.first].model for run in (a, b)]
    ours, theirs = ({parameter.name for parameter in model.parameters} for model in models)
    if ours != theirs and not gaps.match(*models).names:
        raise CannotCompare(
            f"{a.name} and {b.name} are not comparable: they train different models, which have "
            "no parameter of the same name and shape"
        )


def _describe_alignment(
    a: Run, b: Run, offset: int, numbers: list[int], is_to_the_end: bool
) -> list[str]:
    notes = []
    if offset:
        late, whole = (a, b) if offset > 0 else (b, a)
        notes.append(
            f"The runs were lined up by their weights: step {late.first} of {late.name} is step "
            f"{late.first + abs(offset)} of {whole.name}, whose numbers are used here."
        )
    if not is_to_the_end:
        return notes
    if missing := numbers[-1] - numbers[0] + 1 - len(numbers):
        notes.append(f"{missing} of those steps were not recorded in both runs.")
    for run, last in ((a, numbers[-1]), (b, numbers[-1] + offset)):
        if run.last > last:
            notes.append(f"Only {run.name} goes on from there, to its step {run.last}.")
    return notes


def _find_resumed(a: Run, b: Run, offset: int, parting: Parting) -> str | None:
    """The name of the run that was resumed just then, if only one was."""
    names = []
    for run, step, has_begun_late in (
        (a, parting.a, a.first + offset > b.first),
        (b, parting.b, b.first - offset > a.first),
    ):
        # The optimizer loads the first step's rate, so a lost schedule shows on the next.
        numbers = range(step.number - (parting.causes[0].kind == "settings"), step.number + 1)
        has_loaded = any(n > 0 and n in run.places and run.step(n).is_loaded for n in numbers)
        if has_loaded or (has_begun_late and run.first in numbers):
            names.append(run.name)
    return names[0] if len(names) == 1 else None
