"""What diagnosis returns."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pymonitor.steps_format import spell_nonfinite

Severity = Literal["info", "warning", "error"]
SEVERITIES = ("info", "warning", "error")
# These cannot be worked out again from a run's steps.
FROM_BATCHES = ("unnormalized_input", "bad_samples", "flaky_loader")


@dataclass(frozen=True)
class Finding:
    """Something that happened to a run.

    Attributes:
        code: Its kind, such as `"loss_spike"`. The set of codes may grow.
        severity: `"error"` for a run that is being lost, `"warning"`, or `"info"`.
        step: Where it began, in the log's own numbering.
        message: What happened, the evidence, and what to do.
        evidence: The figures behind the message, ready for strict JSON.
    """

    code: str
    severity: Severity
    step: int
    message: str
    evidence: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.severity}: {self.code} at step {self.step}. {self.message}"


def found(code: str, severity: Severity, step: float, message: str, **evidence: Any) -> Finding:
    plain = {
        name: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for name, value in evidence.items()
    }
    return Finding(code, severity, int(step), message, spell_nonfinite(plain))


def in_order(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (finding.step, finding.code))


def counted(count: float, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,.0f} {plural or noun + 's'}"
