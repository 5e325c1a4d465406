"""findings.json in a run's folder. docs/formats.md describes it."""

import json
from dataclasses import asdict
from pathlib import Path

from pymonitor.records import SEVERITIES, Finding

NAME = "findings.json"
FORMAT = "pymonitor.findings"
VERSION = 1

_TYPES = {"code": str, "severity": str, "step": int, "message": str, "evidence": dict}


def save(folder: Path, findings: list[Finding]) -> None:
    document = {"format": FORMAT, "version": VERSION, "findings": list(map(asdict, findings))}
    folder.mkdir(parents=True, exist_ok=True)
    # So that a kill or a full disk leaves the earlier file whole.
    draft = folder / f"{NAME}.partial"
    draft.write_text(json.dumps(document, indent=1))
    draft.replace(folder / NAME)


def load(folder: Path) -> list[Finding]:
    path = folder / NAME
    if not path.exists():
        return []
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > VERSION:
            raise ValueError("it is from a newer release, so upgrade pymonitor")
        findings = [Finding(**{key: item[key] for key in _TYPES}) for item in document["findings"]]
        for finding in findings:
            is_typed = all(isinstance(getattr(finding, k), kind) for k, kind in _TYPES.items())
            if not (is_typed and finding.severity in SEVERITIES):
                raise ValueError("it is corrupt. Delete it to read the rest of the run")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return findings
