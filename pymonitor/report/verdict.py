"""What a run's findings come to: one sentence, and what to do next."""

import re
from typing import NamedTuple

from pymonitor.diagnosis import registry
from pymonitor.diagnosis.finding import counted
from pymonitor.formats.steps import is_step
from pymonitor.records import SEVERITIES, Finding
from pymonitor.report import progress
from pymonitor.report.diagnose import Report


class RunVerdict(NamedTuple):
    grade: str  # "error", "warning", "sound", or "unsure" if the log cannot show it to be sound
    sentence: str
    advice: str


_ENOUGH_POINTS = 5


def judge(report: Report) -> RunVerdict:
    faults = sorted((f for f in report.findings if f.severity != "info"), key=_precedence)
    if not faults:
        return _without_faults(report)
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
    return RunVerdict(lead.severity, f"{opening} {what}.", advice)


def _doubts_the_fall(finding: Finding) -> bool:
    return finding.severity == "error" or finding.code in ("divergence", "uncertain_reading")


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
    if causes:
        advice = f"Start with the {causes[0].code} finding, which may be the cause"
    signs = (first.step, evidence.get("warning_step"), evidence.get("lr_step"))
    back = min((step for step in signs if step is not None and is_step(step)), default=0)
    if evidence.get("kind") == "crashed":
        then = "resume from the last checkpoint"
    elif (report.curve["step"] < back).sum() < _ENOUGH_POINTS:
        then = "start the run again"
    else:
        then = f"resume from a checkpoint before step {back}"
    return RunVerdict("error", f"{_subject(first)} has failed: {what}.", f"{advice}. Then {then}.")


def _without_faults(report: Report) -> RunVerdict:
    fit, opening = report.fits[0], "No fault was found"
    if any(finding.severity != "info" for finding in report.muted):
        opening += " but those that the run muted"
    if not len(report.curve):
        return RunVerdict(
            "unsure", "The run has no steps yet.", "Report again once it has taken some."
        )
    if (ends := progress.ends_of_loss(fit)) is None:
        advice = "Give the wrapper the loss, as in step(loss=loss), so that a rise can be seen."
        if report.curve.is_watched:
            advice = "Check the loss yourself, since only the gradients were seen."
        return RunVerdict("unsure", f"{opening}, though the run logged no loss.", advice)
    if max(len(each.curve) for each in report.fits) < _ENOUGH_POINTS:
        sentence = f"{opening}, but {counted(report.points, 'point')} cannot show much."
        return RunVerdict("unsure", sentence, "Train for longer, or log the loss more often.")
    if any("lost_findings" in finding.evidence for finding in report.findings):
        sentence = f"{opening} in the steps, but not all that the run itself found could be read."
        return RunVerdict("unsure", sentence, "Look for its warnings in the run's own output.")
    if report.log.unread.rows:
        sentence = f"{opening}, but a part of the log could not be read."
        return RunVerdict(
            "unsure", sentence, "Look at it. The uncertain_reading finding says where."
        )
    fine = "Nothing needs to be done."
    fine += " The notes below may be of use." if report.findings else ""
    if len(report.fits) > 1:
        return RunVerdict("sound", f"{opening} in any of the {len(report.fits)} fits.", fine)
    span = f"from {ends.first:.4g} to {ends.last:.4g}"
    if (held_out := progress.held_out_loss(fit)) and held_out.has_risen:
        name, step = held_out.series.name, held_out.lowest_step
        sentence = f"{opening} in training, but {name!r} has risen since step {step}."
        advice = f"That may be overfitting. Compare the checkpoint of step {step} with the last."
        return RunVerdict("unsure", sentence, advice)
    if peak := progress.early_peak(fit, ends.first):
        course = f"from {ends.first:.4g} to {peak:.4g}, and ended at {ends.last:.4g}"
        advice = (
            "Unless it is a GAN's or a policy's, try a lower learning rate or a longer warm-up."
        )
        return RunVerdict("unsure", f"{opening}, but the loss first rose {course}.", advice)
    if not ends.has_fallen:
        sentence = f"{opening}, but the loss has made no clear fall: it went {span}."
        advice = "If it should have fallen, check the learning rate, the labels and the loss."
        return RunVerdict("unsure", sentence, advice)
    return RunVerdict("sound", f"{opening}, and the loss fell {span}.", fine)
