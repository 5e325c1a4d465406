"""What a page or a notebook may show of a finding, since both are passed on to other people.

Note [What is shared]: only evidence that is listed here is shown. A message that quotes a log, an
exception, a source file or a sample must have evidence for it, as every release's has had. So a
message is shown only if all its evidence is, and is otherwise worded again from what is left.
"""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

# Their text is our own, or names a part of the model, a field of the batch, a column or a fit.
_NAMES = {
    *("origin", "kind", "cause", "reason", "phase", "position", "measure", "where", "layers_from"),
    *("parameter", "parameters", "tensor", "layer", "layers", "module", "modules", "op", "dtype"),
    *("last_dead_layer", "first_live_layer", "column", "columns", "fit"),
    *("lost", "missing", "unexpected"),
    *(
        "input",
        "edited_input",
        "zero_input",
        "dataset",
        "datasets",
        "shuffler",
        "exception",
        "signal",
    ),
}
# Other findings take their numbers from the steps and the model. These also see samples' values.
_READ_SAMPLES = ("bad_samples", "flaky_loader", "unnormalized_input")
_LOCATE_SAMPLES = {"indices", "recurring", "positions", "ranks"}
_SPELLED_NUMBERS = ("NaN", "Infinity", "-Infinity")
_MAX_LISTED = 10

_SUMMARIES = {
    "bad_samples": "Some samples look corrupt or empty. If they are wrong, fix or drop them.",
    "flaky_loader": "Some samples were not finite in a worker, but were fine when read again.",
    "unnormalized_input": "An input looks like raw pixel values. Scale it, unless the model does.",
    "nonfinite": "A value was not finite.",
    "dead_run": "The run stopped learning here.",
    "crashed": "The program ended before its time.",
    "out_of_memory": "The program ran out of memory.",
    "hang": "No step has come for a long time. It is held up by the rank and the line that follow.",
    "uncertain_reading": "The log may have been misread.",
}
_FACTS = {
    "fit": "This is in {}.",
    "exception": "The exception is {}.",
    "cause": "The cause is {}.",
    "samples": "The samples' indices are: {}.",
    "input": "The input is {}.",
    "indices": "The samples' indices in the loader's data set are: {}.",
    "positions": "The steps and rows are: {}.",
    "ranks": "The ranks are: {}.",
    "tensor": "The tensor is {}.",
    "op": "It was traced to the operation {}.",
    "file": "The file is {}.",
    "line": "The line is {}.",
    "module": "The module is {}.",
}
_LEFT_OUT = "Text and values from the run are left out here. The text report has them."


def shareable(code: str, message: str, evidence: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The message and the evidence to show."""
    shown = {key: value for key, value in evidence.items() if _is_allowed(code, key, value)}
    if len(shown) == len(evidence):
        return message, shown
    if isinstance(file := evidence.get("file"), str):
        shown["file"] = PureWindowsPath(file).name  # which splits at either kind of slash
    facts = [
        sentence.format(_listed(shown[key]))
        for key, sentence in _FACTS.items()
        if shown.get(key) not in (None, "", [])
    ]
    return " ".join(filter(None, (_SUMMARIES.get(code), *facts, _LEFT_OUT))), shown


def _is_allowed(code: str, key: str, value: Any) -> bool:
    may_be_numbers = code not in _READ_SAMPLES or key in _LOCATE_SAMPLES
    return key in _NAMES or (may_be_numbers and _is_numbers(value))


def _is_numbers(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_numbers, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float) or value in _SPELLED_NUMBERS


def _listed(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    items = (tuple(item) if isinstance(item, list) else item for item in value[:_MAX_LISTED])
    more = len(value) - _MAX_LISTED
    return ", ".join(map(str, items)) + (f" and {more} more" if more > 0 else "")
