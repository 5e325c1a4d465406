"""What a run's findings come to: one sentence, and what to do next."""

import re

from pymonitor.diagnosis import registry
from pymonitor.formats.steps import is_step
from pymonitor.records import SEVERITIES, Finding
from pymonitor.report import progress, timing
from pymonitor.report.all_clear import ENOUGH_POINTS, RunVerdict, judge_without_faults
from pymonitor.report.diagnose import Report


def judge(report: Report) -> RunVerdict:
    faults = sorted((f for f in report.findings if f.severity != "info"), key=_precedence)
    verdict = _judge_faults(report, faults) if faults else judge_without_faults(report)
    return verdict._replace(sentence=f"{verdict.sentence} {timing.describe_state(report)}".strip())


def _judge_faults(report: Report, faults: list[Finding]) -> RunVerdict:
    fatal = [f for f in faults if f.severity == "error" and _check(f).role == "failure"]
    if fatal:
        return _lost(report, fatal, [f for f in faults if _check(f).role == "cause"])
    lead, others = faults[0], len(faults) - 1
    what, advice = _describe(lead)
    opening = f"{_subject(lead)} needs {'a fix' if lead.severity == 'error' else 'attention'}:"
    ends = progress.ends_of_loss(report.fits[0]) if len(report.fits) == 1 else None
    if ends and ends.has_fallen and not any(_doubts_the_fall(finding) for finding in faults):
        opening = f"The loss fell from {ends.first:.4g} to {ends.last:.4g}, but"
        what = re.sub(r"^the loss (?=spiked|was|jumps)", "it ", what)
    more = f", and there {'is' if others == 1 else 'are'} {others:,} more to read" if others else ""
    advice = f"{advice}. The {lead.code} finding has the details{more}."
    return RunVerdict(
        "failed" if lead.severity == "error" else "suspect", f"{opening} {what}.", advice
    )


def _doubts_the_fall(finding: Finding) -> bool:
    return finding.severity == "error" or finding.code in (
        "divergence",
        "not_learning",
        "uncertain_reading",
    )


def _precedence(finding: Finding) -> tuple[int, bool, int]:
    place = _check(finding).precedence
    return -SEVERITIES.index(finding.severity), "restarted_from" in finding.evidence, place


def _subject(finding: Finding) -> str:
    fit = str(finding.evidence.get("fit", "the run"))
    return fit[:1].upper() + fit[1:]


def _check(finding: Finding) -> registry.Check:
    return registry.declaration(finding.code)


def _describe(finding: Finding) -> registry.Summary:
    if "restarted_from" in finding.evidence:
        headline = f"an attempt went wrong at step {finding.step} and was restarted"
        return registry.Summary(headline, "Check that its cause is gone")
    return registry.summarize(finding)


def _lost(report: Report, fatal: list[Finding], causes: list[Finding]) -> RunVerdict:
    """The earliest error is where to go back to."""
    first = min(fatal, key=lambda finding: (finding.step, _check(finding).precedence))
    fit, evidence = first.evidence.get("fit"), first.evidence
    related = [finding for finding in report.findings if finding.evidence.get("fit") == fit]
    what, advice = _describe(first)
    if evidence.get("kind") == "nonfinite":
        nans = [f for f in related if f.code == "nonfinite" and "restarted_from" not in f.evidence]
        nearest = min(nans, key=lambda finding: abs(finding.step - first.step), default=None)
        if nearest and nearest.step == first.step:
            cause, advice = _describe(nearest)
            what = f"{cause}, and nothing has been learned since"
    is_ending = "ending" in _check(first).reads
    # A dead run's own finding says more of a missing gradient.
    causes = [cause for cause in causes if cause.evidence.get("cause") != "no_gradient"]
    if causes and not is_ending:
        advice = f"Start with the {causes[0].code} finding, which may be the cause"
        if causes[0].severity == "error":  # which needs its fix in any case
            headline, advice = _describe(causes[0])
            what += f", and {headline}"
    signs = (first.step, evidence.get("warning_step"), evidence.get("lr_step"))
    back = min((step for step in signs if step is not None and is_step(step)), default=0)
    if (report.curve["step"] < back).sum() < ENOUGH_POINTS:
        then = "start the run again"
    elif is_ending:
        then = "resume from the last checkpoint"
    else:
        then = f"resume from a checkpoint before step {back}"
    if last := next((f for f in fatal if "ending" in _check(f).reads and not is_ending), None):
        what += f", and then {_describe(last).headline}"
    return RunVerdict("failed", f"{_subject(first)} has failed: {what}.", f"{advice}. Then {then}.")
