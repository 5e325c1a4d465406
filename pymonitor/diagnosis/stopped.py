"""A run that ended on `TrainingDiverged`, which its curve alone need not show to be lost."""

from pymonitor.diagnosis.finding import found
from pymonitor.records import Finding


def describe(began: int, last_step: int, why: str, broken_weight: str | None) -> Finding:
    message = f"The run ended after step {last_step} with TrainingDiverged: {why}"
    named = {"parameter": broken_weight} if broken_weight else {}
    return found("dead_run", "error", began, message, kind="stopped", last_step=last_step, **named)


def is_stop(finding: Finding) -> bool:
    return finding.code == "dead_run" and finding.evidence.get("kind") == "stopped"


def account_for(every: list[Finding], last_step: float) -> list[Finding]:
    """A program may catch the error and go on, and then its run has not ended."""
    findings = [finding for finding in every if not is_stop(finding)]
    stop = next((f for f in every if is_stop(f) and f.evidence.get("last_step") == last_step), None)
    if stop is None:
        return findings
    if any(finding.code == "dead_run" and finding.severity == "error" for finding in findings):
        return findings
    if "parameter" in stop.evidence:  # a NaN that the weights made says nothing of the batch
        findings = [f for f in findings if f.code != "nonfinite" or f.step < stop.step]
    return [*findings, stop]
