"""Makes and words findings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# Released pickles look for Finding here.
from pymonitor.records import Finding, Findings, Severity, spell_nonfinite


def found(code: str, severity: Severity, step: float, message: str, **evidence: Any) -> Finding:
    plain = {
        name: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for name, value in evidence.items()
    }
    return Finding(code, severity, int(step), message, spell_nonfinite(plain))


def in_order(findings: list[Finding]) -> list[Finding]:
    return Findings(sorted(findings, key=lambda finding: (finding.step, finding.code)))


def counted(count: float, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,.0f} {plural or noun + 's'}"


def joined(items: Sequence[object], limit: int) -> str:
    """Such as "1, 2, 3 and 7 more"."""
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more
