"""The run went back to earlier weights, or considered that and went on."""

import logging
from dataclasses import dataclass

from pymonitor.diagnosis.evidence import Context, Evidence, Words, words
from pymonitor.diagnosis.registry import Check, Summary
from pymonitor.diagnosis.view import RewindMark, RunView
from pymonitor.records import Finding

CHECK = Check(
    code="rewind",
    reads=("curve",),
    headline="the loss rose and a rewind was considered at step {step}",
    advice="Find out why it rose",
    role="symptom",
    precedence=230,
    once_per=("step",),
)


@dataclass(frozen=True)
class MarkedRewind(Evidence):
    """All that the steps say. The run's own finding, which says more, takes its place."""

    mark: RewindMark

    def describe(self, context: Context) -> Words:
        old = f"the weights from before step {self.mark.to_step}"
        outcome = (
            f"went back to {old}" if self.mark.kept else f"went on as it was, and not from {old}"
        )
        message = f"After a rise in the loss or a fault, the run {outcome}."
        return words(message, **self.mark._asdict())


def detect(run: RunView, earlier: list[MarkedRewind]) -> list[MarkedRewind]:
    marks = (mark for mark in run.rewinds if run.is_new(mark.from_step))
    return earlier + [MarkedRewind(m.from_step, "warning" if m.kept else "info", m) for m in marks]


def log_level(finding: Finding, usual: int) -> int:
    """The weights may have changed, which must be heard."""
    return max(usual, logging.WARNING)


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
