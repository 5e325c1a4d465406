"""findings.json in a run's folder. docs/formats.md describes it."""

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


class Saved(NamedTuple):
    findings: list[Finding]
    damage: str | None = None  # what could not be read, in words


def save(folder: Path, findings: list[Finding], rank: int = 0) -> None:
    document = {"format": FORMAT, "version": VERSION, "findings": list(map(asdict, findings))}
    with own_files.replacing(folder / _name(rank), SIGNATURE) as file:
        file.write(json.dumps(document, indent=1).encode())


def load(folder: Path, rank: int = 0) -> Saved:
    """As much as can be read. A user's own file of this name is no damage."""
    name = _name(rank)
    try:
        if not (path := own_files.own_path(folder / name, SIGNATURE)).exists():
            path = folder / name  # which may be ours, and damaged beyond recognition
        if not path.is_file():
            return Saved([])
        document = json.loads(path.read_bytes())
        if not own_files.is_ours(path, SIGNATURE):
            return Saved([])
        if document["version"] > VERSION:
            return Saved([], f"{name} is from a newer release of pymonitor")
        findings = [_finding(item) for item in document["findings"] if _is_whole(item)]
        lost = len(document["findings"]) - len(findings)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return Saved([], f"{name} could not be read")
    damage = f"{lost} of the findings in {name} could not be read"
    return Saved(findings, damage if lost else None)


def saved_in(folder: Path) -> dict[Path, int]:
    """Each file of ours, with the rank that it is of."""
    named = ((path, _NAMES.fullmatch(path.name)) for path in folder.glob("*.json"))
    return {p: int(m["rank"] or 0) for p, m in named if m and own_files.is_ours(p, SIGNATURE)}


def _name(rank: int) -> str:
    return f"findings-rank-{rank}.json" if rank else NAME


def _finding(item: dict[str, Any]) -> Finding:
    return Finding(**{key: spell_nonfinite(item[key]) for key in _TYPES})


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
