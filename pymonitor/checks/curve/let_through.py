"""The guard applied large steps whole, since they may have been part of the task."""

from dataclasses import replace

import numpy as np

from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import counted, found
from pymonitor.records import SEVERITIES, Finding

_ABOUT_THE_LOSS = ("loss_spike", "divergence", "dead_run")
_RECURRING = 3


def disclose(curve: Curve, findings: list[Finding]) -> list[Finding]:
    """Says so in the gravest finding about the loss, or in one of its own if they recur."""
    is_large = curve.where("reason", "grad_spike") | curve.where("reason", "loss_spike")
    rows = np.flatnonzero(is_large & curve.where("action", "apply"))
    if not (curve.is_guarded and rows.size):
        return findings
    sentences = (
        f"The guard let {counted(len(rows), 'large step')} through, from step "
        f"{curve.step_at(rows[0])}, since a sound but rare batch looks the same. If large "
        'gradients are unwanted in this run, Policy(max_norm="auto") holds them down.'
    )
    related = [finding for finding in findings if finding.code in _ABOUT_THE_LOSS]
    if related:
        gravest = max(related, key=lambda finding: SEVERITIES.index(finding.severity))
        evidence = {**gravest.evidence, "let_through": len(rows)}
        told = replace(gravest, message=f"{gravest.message} {sentences}", evidence=evidence)
        return [told if finding is gravest else finding for finding in findings]
    if len(rows) < _RECURRING:
        return findings
    steps = curve["step"][rows[:100]].astype(int)
    evidence = {
        "origin": "let_through",
        "count": len(rows),
        "steps": steps,
        "let_through": len(rows),
    }
    return [*findings, found("loss_spike", "info", steps[0], sentences, **evidence)]
