"""findings.json in a run's folder. docs/reference.md describes it."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from pymonitor.formats import own_files
from pymonitor.formats.steps import is_step
from pymonitor.records import SEVERITIES, Finding, spell_nonfinite

NAME = "findings.json"
FORMAT = "pymonitor.findings"
VERSION = 1
SIGNATURE = f'"{FORMAT}"'.encode()

_NAMES = re.compile(rf"({own_files.PREFIX})?findings(-rank-(?P<rank>\d+))?\.json")
_TYPES = {"code": str, "severity": str, "step": int, "message": str, "evidence": dict}
# The evidence that a report takes apart, and the type of its items.
_LISTS = {"positions": list, "layers": str, "ranks": int}


# A file with no list of the observed findings is from a release with no facts.jsonl. These are the
# codes that it took from the batches, the loop or the rewind,
_OBSERVED_THEN = (
    *("unnormalized_input", "bad_samples", "flaky_loader", "repeated_data", "rewind"),
    *("stale_gradients", "not_in_optimizer", "no_gradient", "eval_mode", "wrong_loss_input"),
    *("loss_broadcast", "lr_schedule"),
)
# and these are the evidence and the words that it took from a batch or a trace.
_FROM_A_BATCH = {"input", "edited_input", "empty_input", "inputs_are_clean", "batch_is_gone"}
_FROM_A_TRACE = {"op", "unfinished"}
_WORDS_FROM_A_BATCH = "inputs were checked and showed nothing"


class SavedFindings(NamedTuple):
    findings: list[Finding]
    observed: list[Finding]  # what the steps and their facts cannot give again
    damage: str | None = None  # what could not be read, in words


def save(folder: Path, findings: list[Finding], observed: list[Finding], rank: int = 0) -> None:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "findings": list(map(asdict, findings)),
        "observed": list(map(asdict, observed)),
    }
    with own_files.replacing(folder / _name(rank), SIGNATURE) as file:
        file.write(json.dumps(document, indent=1).encode())


def load(folder: Path, rank: int = 0) -> SavedFindings:
    """As much as can be read. A user's own file of this name is no damage."""
    name = _name(rank)
    try:
        if not (path := own_files.own_path(folder / name, SIGNATURE)).exists():
            path = folder / name  # which may be ours, and damaged beyond recognition
        if not path.is_file():
            return SavedFindings([], [])
        document = json.loads(path.read_bytes())
        if not own_files.is_ours(path, SIGNATURE):
            return SavedFindings([], [])
        if document["version"] > VERSION:
            return SavedFindings([], [], f"{name} is from a newer release of pymonitor")
        findings = _whole_ones(document["findings"])
        if "observed" in document:
            observed = _whole_ones(document["observed"])
            lost = len(document["observed"]) - len(observed)
        else:
            observed, lost = _observed_then(findings), len(document["findings"]) - len(findings)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return SavedFindings([], [], f"{name} could not be read")
    damage = f"{lost} of the findings in {name} could not be read"
    return SavedFindings(findings, observed, damage if lost else None)


def saved_in(folder: Path) -> dict[Path, int]:
    """Each file of ours, with the rank that it is of."""
    named = ((path, _NAMES.fullmatch(path.name)) for path in folder.glob("*.json"))
    return {p: int(m["rank"] or 0) for p, m in named if m and own_files.is_ours(p, SIGNATURE)}


def _name(rank: int) -> str:
    return f"findings-rank-{rank}.json" if rank else NAME


def _observed_then(findings: list[Finding]) -> list[Finding]:
    keys = {key for finding in findings if finding.code == "nonfinite" for key in finding.evidence}
    codes = (
        (*_OBSERVED_THEN, "nonfinite") if keys & (_FROM_A_BATCH | _FROM_A_TRACE) else _OBSERVED_THEN
    )
    return [
        finding
        for finding in findings
        if finding.code in codes
        or finding.evidence.get("kind") == "stopped"
        or _WORDS_FROM_A_BATCH in finding.message
    ]


def _whole_ones(items: Any) -> list[Finding]:
    whole = filter(_is_whole, items)
    return [Finding(**{key: spell_nonfinite(item[key]) for key in _TYPES}) for item in whole]


def _is_whole(item: Any) -> bool:
    if not (isinstance(item, dict) and all(type(item.get(k)) is t for k, t in _TYPES.items())):
        return False
    lists = {key: item["evidence"].get(key, []) for key in _LISTS}
    return (
        item["severity"] in SEVERITIES
        and is_step(item["step"])
        and all(type(v) is list and set(map(type, v)) <= {_LISTS[k]} for k, v in lists.items())
        and all(len(place) == 2 and is_step(place[0]) for place in lists["positions"])
    )
