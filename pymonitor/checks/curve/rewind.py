"""What rewinds did to the curve, or when one would have been considered."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from pymonitor import _rule
from pymonitor.checks.curve.dead_run import start_of_final
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check, Summary
from pymonitor.records import Finding, Severity

CHECK = Check(
    code="rewind",
    reads=("curve",),
    headline="the loss rose and a rewind was considered at step {step}",
    advice="Find out why it rose",
    role="symptom",
    precedence=230,
    once_per=("step",),
)

_SETTING = 'Policy(on_divergence="rewind")'


def without_fault_skips(curve: Curve) -> Curve:
    """The skips just before a rewind came from the weights, and say nothing of their batches."""
    is_kept, is_skip = np.ones(len(curve), bool), curve.where("action", "skip")
    for rewind in filter(itemgetter("kept"), _rewinds_in(curve)):
        end = curve["step"].searchsorted(rewind["from_step"], "right")
        start = curve["step"].searchsorted(rewind["to_step"])
        is_kept[start + start_of_final(is_skip[start:end]) : end] = False
    return curve.take(is_kept)


def account_for(curve: Curve, findings: list[Finding]) -> list[Finding]:
    rewinds = _rewinds_in(curve)
    if not rewinds:
        return _suggest(curve, findings)
    # The rewind tells of these, and the run did not get over them by itself.
    lasting = [f for f in findings if not any(_is_abandoned(f, rewind) for rewind in rewinds)]
    return [*lasting, *map(_describe, rewinds)]


def _rewinds_in(curve: Curve) -> list[dict[str, Any]]:
    """Each is marked on the step after it."""
    marks = (held["rewind"] for held in curve.details.values() if "rewind" in held)
    return [mark for mark in marks if curve["step"][0] <= mark["from_step"] < curve["step"][-1]]


def _is_abandoned(finding: Finding, rewind: dict[str, Any]) -> bool:
    is_within = rewind["to_step"] <= finding.step <= rewind["from_step"]
    return bool(rewind["kept"] and is_within and finding.code == "loss_spike")


def _describe(rewind: dict[str, Any]) -> Finding:
    """All that the steps say. The run's own finding, which says more, replaces it."""
    old = f"the weights from before step {rewind['to_step']}"
    outcome = f"went back to {old}" if rewind["kept"] else f"went on as it was, and not from {old}"
    message = f"After a rise in the loss or a fault, the run {outcome}."
    severity: Severity = "warning" if rewind["kept"] else "info"
    return found("rewind", severity, rewind["from_step"], message, **rewind)


def _suggest(curve: Curve, findings: list[Finding]) -> list[Finding]:
    if not any(map(_needs_rewind, findings)):
        return findings
    steps = np.stack([curve["loss"], curve["grad_norm"], np.nan_to_num(curve["lr"])], axis=1)
    troubles = np.zeros(len(curve))
    _rule.replay_alarms(steps, troubles)
    alarms = curve["step"][troubles > 0].astype(int).tolist()
    return [_with_setting(f, alarms) if _needs_rewind(f) else f for f in findings]


def _needs_rewind(finding: Finding) -> bool:
    is_skipping = finding.code == "dead_run" and finding.evidence.get("kind") == "nonfinite"
    return is_skipping or (finding.code == "divergence" and finding.severity != "info")


def _with_setting(finding: Finding, alarms: list[int]) -> Finding:
    step = next((alarm for alarm in alarms if alarm >= finding.step), None)
    if finding.code == "dead_run":
        step, sentence = None, f"{_SETTING} replaces broken weights by itself."
    elif step is None:
        sentence = f"{_SETTING} can go back to earlier weights if a rise gets worse than this."
    else:
        sentence = f"{_SETTING} would have considered earlier weights after step {step}."
    evidence = finding.evidence if step is None else {**finding.evidence, "rewind_step": step}
    return replace(finding, message=f"{finding.message} {sentence}", evidence=evidence)


def summarize(finding: Finding) -> Summary:
    evidence = finding.evidence
    if not evidence.get("kept"):
        return CHECK.summary(finding)
    if finding.severity == "error":
        advice = "Reset the program's own copy of the weights, which is still broken"
    elif "parameter" in evidence:
        advice = f"Find out what broke {evidence['parameter']}"
    else:
        advice = "Find out why it diverged"
    steps = f"from step {evidence.get('from_step')} to step {evidence.get('to_step')}"
    return Summary(f"it diverged and was rewound {steps}", advice)
